"""With `batch_invariant=True`, a sequence has the bits that it has alone."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from pool_cases import BACKENDS, alone, index, require, spans

from cases import BF16, DEVICE, FP16, FP32, PER_TOKEN, Case, assert_right, assert_same_bits
from deltaflux import chunk_gated_delta_rule, decode_gated_delta_rule, recurrent_gated_delta_rule
from deltaflux.bench.inputs import Shape, make_inputs

pytestmark = pytest.mark.usefixtures("_compile_only_what_runs")

# Three heads of 40 columns leave tails in vector loops, and split unevenly between threads.
CASE = Case(heads=3, keys=32, values=40, raw=True, state_v_first=True)


@pytest.fixture(params=BACKENDS)
def backend(request):
    require(request.param)
    return request.param


def rule(inputs, backend, function=chunk_gated_delta_rule):
    return function(**inputs, batch_invariant=True, backend=backend)


def assert_each_is_as_alone(inputs, backend, function=chunk_gated_delta_rule):
    o, final = rule(inputs, backend, function)
    for span, start, end in zip(spans(inputs), inputs["initial_state"], final, strict=True):
        assert_same_bits((o[span], end[None]), rule(alone(inputs, span, start), backend, function))
    return o, final


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_packed_sequences(backend, dtype):
    """Alone, the short ones would otherwise go token by token."""
    inputs = replace(CASE, tokens=90, offsets=(0, 1, 71, 71, 74, 90), dtype=dtype).inputs()
    require(backend, inputs)
    assert_right(assert_each_is_as_alone(inputs, backend), inputs)


@pytest.mark.parametrize("function", [chunk_gated_delta_rule, recurrent_gated_delta_rule])
def test_one_sequence_at_each_position_of_a_batch(backend, function):
    if (backend, function) == ("hopper", recurrent_gated_delta_rule):
        pytest.skip("it has only the chunked form")
    inputs = replace(CASE, heads=1, tokens=2 if DEVICE.type == "cpu" else 70, batch=8).inputs()
    expected = rule(alone(inputs, spans(inputs)[0], inputs["initial_state"][0]), backend, function)
    for place in range(8):
        moved = {name: inputs[name].roll(place, 0) for name in (*PER_TOKEN, "initial_state")}
        assert_same_bits([x[place : place + 1] for x in rule(inputs | moved, backend, function)], expected)


@pytest.mark.parametrize(("dtype", "v_first"), [(BF16, True), (FP16, False), (FP32, True)], ids=str)
def test_cuts_at_multiples_of_64(backend, dtype, v_first):
    inputs = replace(CASE, heads=1, tokens=195, dtype=dtype, state_v_first=v_first).inputs()
    require(backend, inputs)
    state, outputs = inputs["initial_state"], []
    for ends in pairwise((0, 64, 192, 195)):
        o, state = rule(alone(inputs, (slice(1), slice(*ends)), state[0]), backend)
        outputs.append(o)
    assert_same_bits((torch.cat(outputs, 1), state), rule(inputs, backend))


@pytest.mark.parametrize("name", ["torch", "cpu", "triton"])
@pytest.mark.parametrize("v_first", [False, True])
def test_decode(name, v_first):
    require(name)
    batch = 5 if DEVICE.type == "cpu" else 2000
    inputs = replace(CASE, tokens=1, batch=batch, state_v_first=v_first).inputs()
    del inputs["output_final_state"]
    together = inputs.pop("initial_state")
    apart, decode = together.clone(), partial(rule, backend=name, function=decode_gated_delta_rule)
    o = decode(inputs | {"state": together})
    for n in (0, batch - 1):
        own = {name: inputs[name][n : n + 1] for name in PER_TOKEN} | {"state": apart, "state_indices": index([n])}
        assert_same_bits((decode(inputs | own), apart[n]), (o[n : n + 1], together[n]))


@pytest.mark.parametrize("function", [chunk_gated_delta_rule, recurrent_gated_delta_rule])
@pytest.mark.parametrize("v_first", [False, True])
def test_any_number_of_threads(function, v_first, monkeypatch):
    """The threads decide how heads and columns are shared out."""
    inputs = replace(CASE, tokens=70, heads=6, values=100, dtype=FP32, state_v_first=v_first).inputs("cpu")
    expected = rule(inputs, "cpu", function)
    for threads in (1, 2, 5, 12, 64):
        monkeypatch.setattr("deltaflux.ops.delta_rule.cpu.forward.threads_for", lambda work, count=threads: count)
        assert_same_bits(rule(inputs, "cpu", function), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton", "hopper"])
@pytest.mark.parametrize("heads", [(2, 8), (16, 32)], ids=str)
def test_lengths_that_would_choose_other_kernels(name, heads):
    require(name)
    lengths = (9000, 3, 700, *[130] * 20, 4100)
    inputs = make_inputs(Shape(*heads, lengths), "raw", BF16, DEVICE)
    assert_each_is_as_alone(inputs, name)
