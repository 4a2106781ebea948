"""`gated_rms_norm` against float64."""

import re
from functools import partial

import pytest
import torch
from torch.nn.functional import pad

from cases import BF16, DEVICE, FP16, FP32, FP64, assert_same_bits
from deltaflux import gated_rms_norm
from deltaflux.ops.gated_rms_norm.problem import Problem
from deltaflux.ops.gated_rms_norm.reference import gated_rms_norm as definition
from pointwise import assert_rounded, backend, exact, poison, with_gradients  # noqa: F401

LAYOUTS = {
    "slice": lambda x: pad(x.flatten(-2), (8, 16))[..., 8:-16].unflatten(-1, x.shape[-2:]),
    "unaligned": lambda x: pad(x, (1, 2))[..., 1:-2],
    "heads-first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "interleaved": lambda x: torch.stack([x, x], -1)[..., 0],
}


@pytest.fixture
def norm(backend, monkeypatch):  # noqa: F811
    poison(monkeypatch, Problem)
    return partial(gated_rms_norm, backend=backend)


def make(shape=(2, 5, 3, 32), dtype=BF16, seed=0, **changes):
    random = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    x, gate = ((3 * random(shape)).to(DEVICE, dtype) for _ in "xg")
    return {"x": x, "gate": gate, "weight": random(shape[-1]).to(DEVICE)} | changes


def compare(function, inputs):
    assert_rounded(with_gradients(function, inputs), with_gradients(definition, exact(inputs)))


CASES = {
    "heads": {"shape": (2, 37, 3, 128)},
    "sigmoid": {"shape": (35, 192), "dtype": FP16, "activation": "sigmoid", "eps": 0.5},
    "three-blocks": {"shape": (19, 75), "dtype": FP32, "weight": None},
    "one-row": {"shape": (5,), "dtype": FP32, "activation": "swish", "eps": 0},
    "no-weight": {"weight": None},
    "mixed": {"dtype": FP32, "gate": make()["gate"], "weight": make()["weight"].half()},
    "wide": {"shape": (3, 5000)},
    "empty": {"shape": (2, 0, 8)},
}
LARGE = {"shape": (3001, 30, 192)}


@pytest.mark.parametrize("case", [*CASES.values(), pytest.param(LARGE, marks=pytest.mark.gpu)], ids=[*CASES, "large"])
def test_result_and_gradients(norm, case):
    compare(norm, make(**case))


@pytest.mark.parametrize("relayout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_change_nothing(norm, relayout):
    def strided(x, gate, weight):
        y = norm(relayout(x), relayout(gate), LAYOUTS["interleaved"](weight))
        y.register_hook(relayout)
        return y

    for seed in range(2):
        compare(strided, make(seed=seed))


def test_a_broadcast_gate_and_gradient(norm):
    def total(function, x, gate, weight):
        return function(x, gate[:1, :1, :1, :1].expand(x.shape), weight).sum()

    inputs = make(dtype=FP32)
    actual, expected = (
        with_gradients(partial(total, norm), inputs),
        with_gradients(partial(total, definition), exact(inputs)),
    )
    assert_rounded(actual[1::2], expected[1::2])


@pytest.mark.parametrize(("size", "eps"), [(1e30, 1e-6), (1e-30, 0.0), (1e-30, 1e-6), (0.0, 1e-6)])
def test_squares_beyond_the_range_of_float32(norm, size, eps):
    inputs = make(eps=eps)
    compare(norm, inputs | {"x": size * inputs["x"]})


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gates_from_minus_to_plus_1e4(norm, activation):
    sizes = torch.logspace(-3, 4, 16, device=DEVICE)
    compare(norm, make((4, 32), FP32, gate=torch.cat([-sizes, sizes]).repeat(4, 1), activation=activation))


def test_nan_stays_in_its_row(norm):
    inputs = make((3, 32))
    clean = with_gradients(norm, inputs)
    inputs["x"][1, 7] = torch.nan
    results = with_gradients(norm, inputs)
    assert results[0][1].isnan().all()
    assert_same_bits([x[::2] for x in results[:3]], [x[::2] for x in clean[:3]])


def test_compiled(compile_fully):
    compiled = compile_fully(gated_rms_norm, dynamic=True)
    for rows in (3, 7):
        compare(compiled, make((rows, 32), eps=1e-5))


@pytest.mark.parametrize("backend", [None, "torch"])
def test_opcheck(backend):  # noqa: F811
    leaves = [x.requires_grad_() for x in make((5, 8), FP32).values()]
    torch.library.opcheck(torch.ops.deltaflux.gated_rms_norm.default, (*leaves, 1e-6, "silu", backend))


def test_float64_and_forward_mode():
    leaves = [x.double().requires_grad_() for x in make((3, 4)).values()]
    assert gated_rms_norm(*leaves).dtype == FP64
    assert torch.autograd.gradcheck(gated_rms_norm, leaves, check_forward_ad=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate": make((5, 7))["x"]}, ValueError, "gate must have shape [..., V] = [5, 8], got [5, 7]"),
        ({"weight": make((7,))["x"]}, ValueError, "weight must have shape [V] = [8], got [7]"),
        ({"gate": None}, TypeError, "gate must be a tensor, got NoneType"),
        ({"eps": None}, TypeError, "eps must be a number, got NoneType"),
        ({"eps": -1.0}, ValueError, "eps must not be negative, got -1.0"),
        ({"activation": None}, ValueError, "activation must be 'silu', 'swish' or 'sigmoid', got None"),
    ],
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        gated_rms_norm(**make((5, 8), **change))
