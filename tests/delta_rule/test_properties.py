"""Drawn calls of the gated delta rule, with the configurations that the library itself chooses."""

from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch

from cases import BF16, CASES, DEVICE, FP32, PER_TOKEN, TOLERANCE, Case, assert_same_bits
from deltaflux import chunk_gated_delta_rule, recurrent_gated_delta_rule, reference
from deltaflux.bench.accuracy import result_error
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.dispatch import why_unusable
from differentiation import assert_right_gradients, exact_gradients
from strategies import (
    ON_GPU,
    dtypes,
    each_kind,
    given,
    laid_out,
    lengths,
    packings,
    seeds,
    st,
    with_laid_out_gradients,
)

# Other tests compile the kernels of these too.
PACKED = {name: CASES[name] for name in ("ragged-raw-bf16", "ragged-raw-fp16", "ragged-raw-fp32", "v-first")}
DENSE = {name: CASES[name] for name in ("plain-bf16", "heads-64x128-bf16", "heads-100x100-fp16")}
MOST_TOKENS = 6000 if ON_GPU else 200
exact_rule = partial(chunk_gated_delta_rule, backend="torch") if ON_GPU else reference.gated_delta_rule


def _edit(x, options, narrow):
    x.update({name: value for name, value in options.items() if "A_log" in x or name != "allow_neg_eigval"})
    x.update({name: x[name].to(dtype) for name, dtype in narrow.items() if x.get(name) is not None})


def free_kinds(packed, **options):
    """Any sizes, dtypes and options. In very small heads, single sums that cancel would make up the error."""
    options |= {"scale": st.floats(0.1, 2), "allow_neg_eigval": st.just(True), "dt_bias": st.none()}
    narrow = dict.fromkeys(("g", "beta", "A_log", "initial_state"), dtypes) | {"cu_seqlens": st.just(torch.int32)}
    edits = st.builds(
        partial,
        st.just(_edit),
        options=st.fixed_dictionaries({}, optional=options),
        narrow=st.fixed_dictionaries({}, optional=narrow),
    )
    sizes = st.sampled_from([16, 32, 64]) | st.integers(12, 72)
    choices = {"dtype": dtypes, "raw": st.booleans(), "state_v_first": st.booleans(), "edit": edits}
    return st.builds(Case, offsets=packed.map(lambda x: (0,) if x else None), keys=sizes, values=sizes, **choices)


any_kind = each_kind(
    PACKED | DENSE | {"no-states": CASES["no-states"]},
    free_kinds(st.booleans(), initial_state=st.none(), output_final_state=st.just(False)),
)


@pytest.fixture(params=["torch", "cpu", "triton", "hopper"])
def backend(request):
    if reason := why_unusable(request.param, DEVICE):
        pytest.skip(reason)
    return request.param


def draw_inputs(data, kinds, backend, least=0):
    case, most = data.draw(kinds, label="kind"), data.draw(st.sampled_from([200, MOST_TOKENS]))
    if ON_GPU and (reason := backends.LIMITS[backend](Problem(**replace(case, edit=None, tokens=1).inputs()))):
        pytest.skip(reason)
    if case.offsets is None:
        batch = data.draw(st.integers(1, 3), label="batch")
        rows = {"batch": batch, "tokens": data.draw(lengths(most // batch, least), label="tokens")}
    else:
        rows = data.draw(packings(most, least), label="packing")
    key_heads, group = data.draw(st.tuples(st.integers(1, 5 if ON_GPU else 2), st.integers(1, 4 if ON_GPU else 2)))
    return replace(case, key_heads=key_heads, heads=key_heads * group, **rows).inputs(
        seed=data.draw(seeds, label="seed")
    )


def draw_form(data, backend, inputs):
    """Token by token, the interpreter takes only short calls."""
    slow = backend == "triton" and not ON_GPU and inputs["g"].numel() > 100
    forms = [chunk_gated_delta_rule] + [recurrent_gated_delta_rule] * (backend != "hopper" and not slow)
    return partial(data.draw(st.sampled_from(forms), label="form"), backend=backend)


def assert_right(result, inputs):
    """A head's error is taken over all the sequences."""
    exact = exact_rule(**inputs | {name: inputs[name].double() for name in "qkv"})
    assert [x is None or x.shape for x in result] == [x is None or x.shape for x in exact]
    assert (result[0].dtype, result[1] is None or result[1].dtype == FP32) == (inputs["v"].dtype, True)
    assert result_error(result, exact) <= TOLERANCE[inputs["v"].dtype]


def spans(inputs):
    """Each sequence's row, first token and end."""
    if "cu_seqlens" in inputs:
        return [(0, *ends) for ends in pairwise(inputs["cu_seqlens"].tolist())]
    return [(row, 0, inputs["v"].shape[1]) for row in range(len(inputs["v"]))]


def run_on(rule, inputs, chosen, state, o):
    """Run the chosen spans as a call of their own, write their rows of o, and return their states."""
    packed, sizes = "cu_seqlens" in inputs, [end - start for _, start, end in chosen]
    rows = {x: torch.cat([inputs[x][r : r + 1, start:end] for r, start, end in chosen], int(packed)) for x in PER_TOKEN}
    if packed:
        rows["cu_seqlens"] = torch.tensor([0, *sizes]).cumsum(0).to(inputs["cu_seqlens"])
    outputs, state = rule(**inputs | rows | {"initial_state": state})
    for (row, start, end), part in zip(chosen, outputs.flatten(0, 1).split(sizes), strict=True):
        o[row, start:end] = part
    return state


@any_kind
@given(st.data())
def test_results(backend, kinds, data):
    inputs = draw_inputs(data, kinds, backend)
    strided = laid_out(data, inputs)
    assert_right(draw_form(data, backend, inputs)(**strided), inputs)
    assert_same_bits(strided, inputs)


@any_kind
@given(st.data())
def test_gradients(backend, kinds, data):
    """A gate's gradient is one sum for each token, so it takes many tokens for their errors to average out."""
    inputs = draw_inputs(data, kinds, backend, least=48)
    # A gradient is rounded to its input's dtype, and the tolerance goes by that of v.
    floats = {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    inputs |= {name: x.float() for name, x in floats.items() if inputs["v"].dtype not in (BF16, x.dtype)}
    rule = with_laid_out_gradients(data, partial(chunk_gated_delta_rule, backend=backend))
    assert_right_gradients(rule, laid_out(data, inputs), exact_gradients(inputs, exact_rule))


@each_kind(PACKED | DENSE, free_kinds(st.booleans()))
@given(st.data())
def test_splitting_anywhere_changes_nothing(backend, kinds, data):
    inputs = draw_inputs(data, kinds, backend)
    whole, state, o = spans(inputs), inputs["initial_state"], torch.zeros_like(inputs["v"])
    cuts = [start + data.draw(lengths(end - start), label="cut") for _, start, end in whole]
    cuts = cuts if "cu_seqlens" in inputs else cuts[:1] * len(cuts)
    heads = [(row, start, cut) for (row, start, _), cut in zip(whole, cuts, strict=True)]
    tails = [(row, cut, end) for (row, _, end), cut in zip(whole, cuts, strict=True)]
    for part in (heads, tails):
        state = run_on(draw_form(data, backend, inputs), inputs, part, state, o)
    assert_right((o, state), inputs)


@each_kind(PACKED, free_kinds(st.just(True)))
@given(st.data())
def test_packing_equals_running_alone(backend, kinds, data):
    inputs = draw_inputs(data, kinds, backend)
    rule, o = draw_form(data, backend, inputs), torch.zeros_like(inputs["v"])
    pairs = zip(spans(inputs), inputs["initial_state"].split(1), strict=True)
    alone = o, torch.cat([run_on(rule, inputs, [span], state, o) for span, state in pairs])
    assert_right(alone, inputs)
    assert result_error(rule(**inputs), [x.double() for x in alone]) <= TOLERANCE[o.dtype]


@each_kind(PACKED, free_kinds(st.just(True)))
@given(st.data())
def test_nothing_outside_a_sequence_changes_its_bits(backend, kinds, data):
    inputs = draw_inputs(data, kinds, backend)
    rule, poison = draw_form(data, backend, inputs), data.draw(st.sampled_from([torch.nan, torch.inf, 1e4]))
    n, (_, start, end) = data.draw(st.sampled_from([*enumerate(spans(inputs))]), label="sequence")
    clean = rule(**inputs)
    for name in PER_TOKEN:
        inputs[name][:, :start] = inputs[name][:, end:] = poison
    inputs["initial_state"][:n] = inputs["initial_state"][n + 1 :] = poison
    assert_same_bits(*[(o[:, start:end], state[n]) for o, state in (clean, rule(**inputs))])
