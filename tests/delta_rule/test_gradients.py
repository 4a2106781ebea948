"""Every back end's gradients against float64 autograd."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cases import BF16, CASES, DEVICE, FP16, FP32, FP64, RAGGED, Case, assert_right, assert_same_bits, to
from deltaflux import chunk_gated_delta_rule, reference
from deltaflux.bench.accuracy import TOLERANCE, relative_error, result_error
from deltaflux.bench.inputs import exact_result
from differentiation import HEAD_AXIS, assert_right_gradients, exact_gradients, gradients, tolerance
from similar_keys import one_head, plain_chunked, similar_keys

# These also run in Triton's interpreter, which takes seconds for each.
QUICK = ("ragged-raw-bf16", "three-to-a-group", "no-states", "heads-5x7-fp16", "rows-past-the-last-offset-fp32")
SIZES = ("5x7", "64x128", "96x192", "100x100", "128x128", "160x128", "256x512")
DECAYS = ("strong-decay", "strong-then-slow-decay", "reset", "huge-first-gate", "no-decay", "extreme-raw-gates")
SLOW = (
    *(f"{tokens}-tokens" for tokens in (0, 1, 63, 64, 65, 128, 700)),
    *("equal-heads", "scale", "v-first", "narrow-gates-and-state", "negative-eigenvalues", "no-dt-bias"),
    *("empty-in-the-middle", "empty-first", "empty-last", "only-an-empty-sequence", "empty-sequence-and-spare-rows"),
    *("rows-before-the-first-offset", "rows-past-the-last-offset-bf16", "many-short-sequences", "eight-columns"),
    *("ragged-raw-fp16", "ragged-raw-fp32", "ragged-raw-fp64", "float16-small-gradients", "uneven-and-zero-rows-bf16"),
    *(f"heads-{size}-bf16" for size in SIZES),
    *("heads-100x100-fp16", "heads-256x512-fp32", "tiny-betas", "rates-1-to-16-bf16", "rates-1-to-16-fp32"),
    *(f"{name}-{dtype}" for name in DECAYS for dtype in ("bf16", "fp32")),
)


def _tiny_betas(x):
    x["beta"][:, :, 0], x["beta"][:, 30:90:2, 1], x["beta"][:, 31:90:2, 1] = 0, -1e-12, 1e-35


def _rates_1_to_16(x):
    x["A_log"] = torch.linspace(1, 16, len(x["A_log"])).log()


def _small_state(x):
    x["v"], x["initial_state"], x["beta"] = 1e-2 * x["v"], 1e-2 * x["initial_state"], 1e-2 * x["beta"]


RATES = Case(tokens=256, key_heads=2, heads=8, raw=True, edit=_rates_1_to_16)
ALL_CASES = CASES | {
    "tiny-betas": Case(edit=_tiny_betas),
    "rates-1-to-16-bf16": RATES,
    "rates-1-to-16-fp32": replace(RATES, dtype=FP32),
    "float16-small-gradients": Case(dtype=FP16, edit=_small_state),
}


@cache
def expected(name):
    return exact_gradients(ALL_CASES[name].inputs("cpu"))


@pytest.fixture
def _not_interpreted(backend):
    if backend == "triton" and DEVICE.type == "cpu":
        pytest.skip("too slow in the interpreter")


@pytest.fixture
def _chunked(variant):
    if variant.endswith("recurrent"):
        pytest.skip("its backward pass is the chunked one")


@pytest.fixture
def rule(run):
    return lambda **inputs: run(inputs)


@pytest.mark.usefixtures("_chunked")
@pytest.mark.parametrize("name", QUICK)
def test_gradients(rule, name):
    assert_right_gradients(rule, CASES[name].inputs(), expected(name))


@pytest.mark.usefixtures("_chunked", "_not_interpreted")
@pytest.mark.parametrize("name", SLOW)
def test_more_gradients(rule, name):
    assert_right_gradients(rule, ALL_CASES[name].inputs(), expected(name))


@pytest.mark.parametrize("variant", ["cpu-recurrent", "triton-recurrent"])
def test_recurrent_gradients(rule):
    assert_right_gradients(rule, Case(tokens=20, offsets=(0, 3, 20), raw=True).inputs())


@pytest.mark.usefixtures("_chunked", "_not_interpreted")
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@pytest.mark.parametrize("beta", [0.835, 1, 1.9])
@pytest.mark.parametrize("cosine", [1, 0.99])
def test_similar_keys(rule, cosine, beta, dtype):
    case = similar_keys(cosine, beta, dtype, heads=8 if DEVICE.type == "cuda" else 1)
    inputs = case.inputs("cpu")
    upstream, exact = exact_gradients(inputs, partial(chunk_gated_delta_rule, backend="torch"))
    ours = gradients(rule, case.inputs(), upstream)

    def plain_rule(**inputs):
        results = [plain_chunked(inputs, head) for head in range(case.heads)]
        return torch.cat([o for o, _ in results], 2), torch.cat([state for _, state in results], 1)

    plain = exact if dtype == FP32 else gradients(plain_rule, inputs, upstream)
    for name, axis in ((name, HEAD_AXIS[name]) for name in exact):
        ours_error, plain_error = (
            torch.tensor(
                [relative_error(*one_head((x[name], exact[name]), h, (axis, axis)), axis) for h in range(case.heads)]
            )
            for x in (ours, plain)
        )
        assert ours_error.median() <= max(tolerance(name, dtype), 2 * plain_error.median()), name
        assert ours_error.max() <= max(tolerance(name, dtype), 2 * plain_error.max()), name


@pytest.mark.gpu
@pytest.mark.usefixtures("_chunked")
@pytest.mark.parametrize("size", [64, 100, 128])
def test_every_configuration_at_sizes_that_compilers_have_got_wrong(rule, size):
    """On Hopper, Triton 3.4 to 3.7.0 has miscompiled a transposed product that feeds another."""
    inputs = Case(tokens=2048, batch=4, key_heads=8, heads=8, keys=size, values=size, dtype=FP16).inputs()
    assert result_error(rule(**inputs), exact_result(inputs)) <= TOLERANCE[FP16]
    assert_right_gradients(rule, inputs, exact_gradients(inputs, partial(chunk_gated_delta_rule, backend="torch")))


@pytest.mark.usefixtures("_chunked", "_not_interpreted")
def test_ways_to_call_backward(rule):
    """Each result alone, gradients of stride 0, one input alone, a kept graph and checkpointing."""
    inputs = replace(RAGGED, raw=True).inputs()
    ones = [torch.ones_like(x) for x in rule(**inputs)]
    whole = gradients(rule, inputs, ones)
    assert_same_bits(gradients(partial(checkpoint, rule, use_reentrant=False), inputs, ones), whole)
    for name in ("k", "initial_state", "dt_bias"):
        leaf = inputs[name].detach().requires_grad_()
        with torch.no_grad():
            assert rule(**inputs | {name: leaf})[0].grad_fn is None
        o, final_state = rule(**inputs | {name: leaf})
        for _ in range(2):
            assert_same_bits(torch.autograd.grad(o.sum() + final_state.sum(), leaf, retain_graph=True)[0], whole[name])
    parts = [torch.autograd.grad(x.sum(), leaf, retain_graph=True)[0] for x in (o, final_state)]
    torch.testing.assert_close(sum(parts), whole[name], rtol=0, atol=2e-2 * max(x.abs().max() for x in parts))


@pytest.mark.usefixtures("_chunked", "_not_interpreted")
def test_nan_stays_in_its_sequence(rule):
    inputs = replace(RAGGED, raw=True).inputs()
    upstream = [torch.ones_like(x) for x in rule(**inputs)]
    clean = gradients(rule, inputs, upstream)
    for x in (*(inputs[name] for name in ("q", "k", "v", "g", "beta")), upstream[0]):
        x[:, 64:129] = torch.nan
    spoilt = gradients(rule, inputs, upstream)
    for name in ("q", "k", "v", "g", "beta"):
        assert_same_bits(*([x[name][:, :64], x[name][:, 129:]] for x in (spoilt, clean)))


def test_offsets_edited_before_the_backward_pass_raise():
    inputs = RAGGED.inputs()
    o, _ = chunk_gated_delta_rule(**inputs | {"v": inputs["v"].requires_grad_()})
    inputs["cu_seqlens"][1] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        o.sum().backward()


def test_gradients_under_autocast():
    inputs = replace(RAGGED, raw=True).inputs()
    mixed = inputs | {"q": inputs["q"].float(), "k": inputs["k"].float()}
    with torch.autocast(DEVICE.type, dtype=BF16):
        assert_right_gradients(chunk_gated_delta_rule, mixed, expected("ragged-raw-bf16"))


@pytest.mark.parametrize("name", ["ragged-raw-bf16", "no-states"])
def test_compiled_gradients(name, compile_fully):
    assert_right_gradients(compile_fully(chunk_gated_delta_rule), CASES[name].inputs(), expected(name))


def test_one_compiled_graph_trains_on_every_length(portable_backend, compile_fully):
    rule = compile_fully(
        partial(chunk_gated_delta_rule, backend=portable_backend if DEVICE.type == "cpu" else None), dynamic=True
    )
    for number, tokens in enumerate((20, 70) if DEVICE.type == "cpu" else (150, 20, 3000)):
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_right_gradients(rule, Case(tokens=tokens).inputs())


def test_a_second_derivative():
    def second_derivative(function, inputs):
        k, g = (inputs[name].detach().requires_grad_() for name in "kg")
        o, _ = function(**inputs | {"k": k, "g": g})
        return torch.autograd.grad(torch.autograd.grad(o.square().sum(), k, create_graph=True)[0].square().sum(), g)[0]

    inputs = Case(tokens=20, dtype=FP32).inputs()
    wide = {name: inputs[name].to("cpu", FP64) for name in HEAD_AXIS if name in inputs}
    exact = second_derivative(reference.gated_delta_rule, to("cpu", inputs) | wide)
    assert relative_error(second_derivative(chunk_gated_delta_rule, inputs).cpu(), exact, 2) <= tolerance("g", FP32)


def test_forward_mode():
    inputs = Case(tokens=20, dtype=FP32).inputs()
    without_state = inputs | {"initial_state": None}  # Then the output is linear in v.
    _, tangent = torch.func.jvp(lambda v: chunk_gated_delta_rule(**inputs | {"v": v}), (inputs["v"],), (inputs["v"],))
    assert_right(tangent, without_state)
