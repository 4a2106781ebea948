"""`gated_delta_gates` against float64."""

import re
from functools import partial

import pytest
import torch

from cases import BF16, DEVICE, FP16, FP32, FP64, Case, assert_same_bits
from deltaflux import gated_delta_gates, recurrent_gated_delta_rule, reference

# Each element is right to its dtype's last place, or to 1e-5 in float32.
RELATIVE = {FP32: 1e-5, FP16: 2**-10, BF16: 2**-7}


@pytest.fixture
def gates(portable_backend):
    return partial(gated_delta_gates, backend=portable_backend)


def make(*shape, dtype=BF16):
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    a, b = ((3 * random(shape)).to(DEVICE, dtype) for _ in "ab")
    return [a, b, random(shape[-1]).to(DEVICE), random(shape[-1]).to(DEVICE)]


def assert_close(actual, exact):
    for x, y in zip(actual, exact, strict=True):
        assert x.shape == y.shape
        tiny = max(torch.finfo(x.dtype).tiny * torch.finfo(x.dtype).eps, 1e-36)
        torch.testing.assert_close(x.double(), y, rtol=RELATIVE[x.dtype], atol=tiny)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("shape", [(2, 70, 32), (300, 30), (48,), (5, 1), (3, 2, 2, 300), (2, 0, 8)], ids=str)
def test_shapes_and_dtypes(gates, shape, dtype):
    inputs = make(*shape, dtype=dtype)
    g, beta = gates(*inputs)
    assert (g.dtype, beta.dtype) == (FP32, dtype)
    assert_close((g, beta), reference.gated_delta_gates(*inputs))


@pytest.mark.parametrize(("g_dtype", "expected"), [(None, BF16), (FP16, FP16)])
def test_the_dtype_of_g_and_no_bias(gates, g_dtype, expected):
    a, b, A_log, _ = make(9, 32)
    g, beta = gates(a, b.float(), A_log.half(), None, g_dtype=g_dtype)
    assert (g.dtype, beta.dtype) == (expected, FP32)
    assert_close((g, beta), reference.gated_delta_gates(a, b, A_log.half(), None))


def extreme():
    sizes = torch.logspace(-3, 4, 64, device=DEVICE)
    x = torch.cat([-sizes, sizes])[:, None].repeat(1, 4)
    return [x, x.flip(0), *make(4)[2:]]


def test_it_is_stable_from_minus_to_plus_1e4(gates):
    assert_close(gates(*extreme()), reference.gated_delta_gates(*extreme()))


@pytest.mark.parametrize(
    "relayout",
    [
        lambda a, b: torch.cat([a, b], -1).chunk(2, -1),
        lambda a, b: torch.stack([a, b], -1).unbind(-1),
        lambda a, b: torch.nn.functional.pad(torch.cat([a, b], -1), (1, 0))[..., 1:].chunk(2, -1),
        lambda a, b: [x.mT.contiguous().mT for x in (a, b)],
        lambda a, b: [torch.cat([x, x], 1)[:, :50] for x in (a, b)],
    ],
    ids=["halves", "interleaved", "unaligned", "time-innermost", "padded-batch"],
)
def test_strides_change_nothing(gates, relayout):
    for factor in (1, 2):
        a, b, *parameters = (factor * x for x in make(2, 50, 32))
        assert_close(gates(*relayout(a, b), *parameters), reference.gated_delta_gates(a, b, *parameters))


def gradients(function, inputs):
    leaves = [x if x is None else x.detach().requires_grad_() for x in inputs]
    g, beta = function(*leaves)
    weights = torch.rand(g.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(g)
    ((g * weights).sum() + beta.sum()).backward()
    return [x.grad for x in leaves if x is not None]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "inputs",
    [lambda: make(3, 70, 32), lambda: make(200, 30, dtype=FP32), lambda: [*make(5, 300)[:3], None], extreme],
    ids=["bf16", "fp32", "no-bias", "extreme"],
)
def test_gradients(gates, compile_fully, inputs, compiled):
    exact = gradients(reference.gated_delta_gates, [x if x is None else x.double() for x in inputs()])
    for actual, expected in zip(gradients(compile_fully(gates) if compiled else gates, inputs()), exact, strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=RELATIVE[actual.dtype], atol=1e-6)


def test_float64_and_forward_mode():
    inputs = [x.double().requires_grad_() for x in make(3, 4)]
    assert torch.autograd.gradcheck(partial(gated_delta_gates, g_dtype=None), inputs, check_forward_ad=True)
    assert gated_delta_gates(*inputs, g_dtype=None)[0].dtype == FP64


def test_it_matches_the_fused_options(gates, portable_backend):
    raw = Case(tokens=9, raw=True, dtype=FP32).inputs() | {"backend": portable_backend}
    g, beta = gates(raw["g"], raw["beta"], raw["A_log"], raw["dt_bias"])
    plain = raw | {"g": g, "beta": beta, "A_log": None, "dt_bias": None}
    plain |= {"use_gate_in_kernel": False, "use_beta_sigmoid_in_kernel": False}
    assert_same_bits(recurrent_gated_delta_rule(**plain), recurrent_gated_delta_rule(**raw))


def test_opcheck(portable_backend):
    inputs = [x.requires_grad_() for x in make(5, 8, dtype=FP32)]
    report = torch.library.opcheck(torch.ops.deltaflux.gated_delta_gates.default, (*inputs, None, portable_backend))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"b": make(5, 7)[0]}, ValueError, "b must have shape [..., HV] = [5, 8], got [5, 7]"),
        ({"A_log": make(7)[0]}, ValueError, "A_log must have shape [HV] = [8], got [7]"),
        ({"dt_bias": 0.5}, TypeError, "dt_bias must be a tensor, got float"),
        ({"a": make(5, 8)[0].long()}, TypeError, "a must have dtype"),
        ({"g_dtype": torch.int32}, TypeError, "g_dtype must be a floating-point dtype or None, got torch.int32"),
        ({"backend": "hopper"}, ValueError, "this operation does not have it"),
    ],
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        gated_delta_gates(**dict(zip(("a", "b", "A_log", "dt_bias"), make(5, 8), strict=True)) | change)
