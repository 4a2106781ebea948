"""What only a GPU can show of prefill through a pool."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from pool_cases import BACKENDS, alone, assert_prefills, flags, index, pooled, require, spans

from cases import BF16, DEVICE, TOLERANCE, Case, assert_same_bits
from deltaflux import Checkpoints, Slots, prefill_gated_delta_rule
from deltaflux.bench.accuracy import result_error
from deltaflux.bench.inputs import Shape, exact_result, make_inputs
from deltaflux.bench.timing import memory
from large import large

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_compile_only_what_runs")]


@pytest.fixture(params=[name for name in BACKENDS if name != "cpu"])
def backend(request):
    require(request.param)
    return request.param


def routed(case, slots=8):
    inputs, pages = pooled(case, slots)
    kept = Checkpoints(inputs["state"], *(index(x).contiguous() for x in ([0, 0, 0], [0, 0, 0])))
    return inputs | {
        "state_indices": Slots(index([0, 0, 0]), fresh=flags(0, 0, 0), padding=0),
        "checkpoints": kept,
    }, pages


def test_a_graph_captured_on_padding_replays_with_new_indices(backend):
    inputs, pages = routed(Case(tokens=400, offsets=(0, 0, 0, 0), raw=True, state_v_first=True))
    inputs |= {"out": torch.empty_like(inputs["v"])}
    prefill_gated_delta_rule(**inputs, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        prefill_gated_delta_rule(**inputs, backend=backend)
    slots, kept = inputs["state_indices"], inputs["checkpoints"]
    for step in (
        ([0, 200, 201, 400], [3, 1, 5], [0, 1, 0], [192, 0, 64], [2, 0, 7]),
        ([0, 70, 300, 330], [2, 0, 1], [1, 0, 0], [64, 128, 0], [6, 4, 0]),
    ):
        for x, values in zip((inputs["cu_seqlens"], slots.read, slots.fresh, *kept[1:]), step, strict=True):
            x.copy_(torch.tensor(values))
        assert_prefills(lambda **_: graph.replay() or inputs["out"], inputs, pages)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_pool_is_never_copied(compile_fully, compiled):
    inputs, pages = routed(Case(tokens=100, offsets=(0, 70, 80, 100), raw=True, state_v_first=True), slots=200)
    inputs["state_indices"].read.copy_(torch.tensor([5, 199, 0]))
    prefill = compile_fully(prefill_gated_delta_rule) if compiled else prefill_gated_delta_rule
    assert_prefills(prefill, inputs, pages)
    assert memory(lambda: prefill(**inputs))[1] < pages.nbytes / 4


@large
def test_slots_beyond_32_bits(backend):
    inputs, _ = pooled(Case(tokens=100, key_heads=16, heads=32, keys=128, values=128, raw=True, state_v_first=True), 1)
    pages = torch.zeros(4104, 32 * 128 * 128 + 4096, device=DEVICE)
    pool = pages[:, 4096:].view(4104, 32, 128, 128)
    pool[[1, 4100]] = inputs["state"]
    low, high = (
        prefill_gated_delta_rule(
            **inputs | {"state": pool},
            state_indices=Slots(index([slot]), index([slot + 1])),
            checkpoints=Checkpoints(pool, index([64]), index([slot + 2])),
            backend=backend,
        )
        for slot in (1, 4100)
    )
    assert_same_bits((high, pool[4100:4103]), (low, pool[1:4]))
    assert pages.any(1).nonzero().flatten().tolist() == [1, 2, 3, 4100, 4101, 4102]


@large
@pytest.mark.parametrize("name", ["triton", "hopper"])
def test_long_sequences_that_are_cut_update_their_slots_in_place(name):
    """The piece that ends a sequence writes the slot that the first piece reads."""
    require(name)
    lengths = (20000, 70, 3000, 9000)
    inputs = make_inputs(Shape(2, 8, lengths), "slow", BF16, DEVICE)
    states, _ = inputs.pop("initial_state"), inputs.pop("output_final_state")
    tokens = index([[64, 8192, 19968], [64, 0, 0], [128, 0, 0], [1024, 1088, 0]])
    slots, results = Slots(index([0, 1, -1, 3]), fresh=flags(0, 0, 0, 1)), []
    for _ in range(20):
        pool, kept = states.clone(), Checkpoints(states.new_zeros(12, *states.shape[1:]), tokens)
        o = prefill_gated_delta_rule(**inputs, state=pool, state_indices=slots, checkpoints=kept, backend=name)
        results.append((o, pool, kept.states))
        assert_same_bits(results[-1], results[0])
    for n, span in enumerate(spans(inputs)):
        if n == 2:
            assert_same_bits((o[span].any().item(), kept.states[6:9].any().item(), pool[2]), (False, False, states[2]))
            continue
        ends = [(None, pool[n]), *zip(tokens[n].tolist(), kept.states[3 * n :], strict=False)]
        for end, state in (x for x in ends if x[0] != 0):
            exact = exact_result(alone(inputs, span, None if n == 3 else states[n], end))
            assert result_error((o[span][:, :end], state[None]), exact) <= TOLERANCE[BF16]


def test_many_sequences_with_padding_among_them(backend):
    inputs, pages = pooled(Case(tokens=600, offsets=tuple(range(0, 601, 2)), raw=True, state_v_first=True), 300)
    inputs["state_indices"] = index([-1 if n % 7 == 3 or n > 290 else 299 - n for n in range(300)])
    assert_prefills(partial(prefill_gated_delta_rule, backend=backend), inputs, pages)


@pytest.mark.parametrize(
    ("slots", "tokens", "rows", "message"),
    [
        ([0, 10**6], [0, 0], [0, 0], "less than the number of slots"),
        ([0, 1], [0, 128], [0, 0], "rising multiples of 64"),
        ([0, 1], [64, 0], [10**6, 0], "less than the number of rows"),
    ],
    ids=["slot", "token", "row"],
)
def test_bad_indices_fail_a_device_assertion(slots, tokens, rows, message):
    """A failed assertion ends the CUDA context, so it gets a process of its own."""
    program = f"""
import sys; sys.path += {[str(x) for x in Path(__file__).parents[:2]]}
from pool_cases import *; from cases import Case; from deltaflux import *
inputs, _ = pooled(Case(tokens=70, batch=2))
kept = Checkpoints(inputs["state"].clone(), index({tokens}), index({rows}))
prefill_gated_delta_rule(**inputs, state_indices=index({slots}), checkpoints=kept).cpu()
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert process.returncode != 0
    assert message in process.stdout + process.stderr
