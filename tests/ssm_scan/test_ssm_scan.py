"""`ssm_scan` on every back end, against the float64 loop."""

import functools
import re
from functools import partial

import pytest
import torch
from ssm_cases import assert_close, assert_right, assert_right_with_gradients, exactly, make, with_gradients

from cases import BF16, DEVICE, FP16, FP32, FP64, assert_same_bits
from deltaflux import ssm_scan
from deltaflux.ops.ssm_scan import reference, tree
from deltaflux.ops.ssm_scan.schedule import choose_lift
from deltaflux.runtime.dispatch import why_unusable


@pytest.fixture(params=["torch", "cpu", "triton"])
def backend(request):
    if reason := why_unusable(request.param, torch.device("cpu") if request.param == "cpu" else DEVICE):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def scan(backend):
    return partial(ssm_scan, backend=backend)


@pytest.fixture
def new(backend):
    return partial(make, device="cpu" if backend == "cpu" else DEVICE)


def with_tensor_step(inputs, shape=()):
    return inputs | {"delta_t": torch.full(shape, inputs["delta_t"], device=inputs["u"].device)}


@pytest.mark.parametrize("tokens", [0, 1, 2, 8, 63, 64, 65])
def test_lengths(scan, new, tokens):
    inputs = new(tokens=tokens)
    y, state = scan(**inputs)
    assert_right((y, state), inputs)
    assert (y.is_contiguous(), state.is_contiguous()) == (True, True)
    assert state.data_ptr() != inputs["initial_state"].data_ptr()


@pytest.mark.parametrize(
    "case",
    [
        {"tokens": 150},
        {"tokens": 0},
        {"tokens": 1},
        {"batch": 0},
        {"N": 1, "D": 1, "P": 1},
        {"N": 33, "kind": "periodic", "batch": 19, "tokens": 5},
        {"N": 40, "kind": "dense", "tokens": 70},
        {"N": 99, "tokens": 11, "batch": 1},
        {"kind": "zero"},
        {"dtype": BF16},
        {"dtype": FP16},
    ],
    ids=str,
)
def test_results_and_gradients(scan, new, case):
    assert_right_with_gradients(scan, with_tensor_step(new(**case)))


@pytest.mark.parametrize("results", [(0,), (1,)], ids=["y", "state"])
def test_gradients_from_one_result_and_no_initial_state(scan, new, results):
    assert_right_with_gradients(scan, new() | {"initial_state": None}, results)


@pytest.mark.parametrize("tokens", [1, 9])
def test_16_bit_tokens_take_float32_matrices_and_a_16_bit_state(scan, new, tokens):
    inputs = with_tensor_step(new(tokens=tokens), (1,))
    inputs |= {name: inputs[name].bfloat16() for name in ("u", "initial_state")}
    y, state = scan(**inputs)
    assert (y.dtype, state.dtype) == (BF16, FP32)
    assert_right((y, state), inputs)


def test_autocast_changes_nothing(scan, new):
    inputs = new(kind="dense", N=20)
    assert_right_with_gradients(torch.autocast(inputs["u"].device.type)(scan), inputs)


def test_streaming_equals_one_call(scan, new):
    inputs, outputs, state = new(tokens=24) | {"initial_state": None}, [], None
    for u in inputs["u"].split([1, 17, 0, 1, 1, 1, 3], 1):
        y, state = scan(**inputs | {"u": u, "initial_state": state})
        outputs.append(y)
    assert_right((torch.cat(outputs, 1), state), inputs)


@pytest.mark.parametrize(
    "relayout",
    [
        lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
        lambda x: torch.nn.functional.pad(x, (1, 2))[..., 1:-2],
        lambda x: x[:1].expand_as(x),
    ],
    ids=["transposed", "unaligned", "broadcast"],
)
def test_strides_change_nothing(scan, new, relayout):
    for seed, tokens in enumerate((9, 9, 1)):  # The second call is replayed.
        inputs = new(tokens=tokens, D=4, N=8, P=4, seed=seed)
        inputs = {name: relayout(x) if torch.is_tensor(x) else x for name, x in inputs.items()}
        assert_right(scan(**inputs), inputs)
    assert_right_with_gradients(scan, inputs | {"u": relayout(new(D=4)["u"])})


def test_calls_repeat_their_bits_and_leave_their_inputs_alone(scan, new):
    inputs, copy = with_tensor_step(new()), with_tensor_step(new())
    assert_same_bits(with_gradients(scan, inputs), with_gradients(scan, inputs))
    assert_same_bits([*inputs.values()], [*copy.values()])


LONG = {
    "small-step": {"delta_t": 1e-4},
    "defective": {"kind": "defective"},
    "rotating": {"kind": "rotating"},
    "rotating-dense": {"kind": "rotating", "N": 24},
}


@functools.cache
def long_case(name):
    inputs = make(**{"batch": 1, "tokens": 65536, "N": 8, "device": "cpu"} | LONG[name])
    if name == "small-step":
        inputs["u"] += 3  # A steady input is what rounding stalls on.
    if name == "rotating-dense":
        basis = torch.linalg.qr(torch.randn(24, 24, generator=torch.Generator().manual_seed(0)))[0]
        inputs["A"] = 10 * basis @ inputs["A"] @ basis.mT - 4e-4 * torch.eye(24)
    return inputs, reference.ssm_scan(**inputs)


@pytest.mark.xdist_group("ssm-long")
@pytest.mark.parametrize("name", LONG)
def test_65536_tokens(scan, backend, name):
    if backend == "triton" and DEVICE.type == "cpu":
        pytest.skip("too long for the interpreter")
    inputs, expected = long_case(name)
    device = "cpu" if backend == "cpu" else DEVICE
    assert_close(scan(**{k: x.to(device) if torch.is_tensor(x) else x for k, x in inputs.items()}), expected, 1e-5)


def unstable(inputs, rate):
    """The first state grows by itself, and nothing feeds it or reads it."""
    inputs["A"][0], inputs["A"][:, 0], inputs["B"][0], inputs["C"][:, 0], inputs["initial_state"][:, 0] = 0, 0, 0, 0, 0
    inputs["A"][0, 0] = rate
    return inputs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes the powers that go unused.
@pytest.mark.parametrize("case", [{}, {"N": 24, "kind": "dense"}], ids=str)
@pytest.mark.parametrize("rate", [4.0, 1e30])
def test_an_unstable_mode_that_holds_nothing_does_no_harm(scan, new, case, rate):
    inputs = unstable(new(batch=1, tokens=300 if rate < 1e3 else 70, **case), rate)
    actual, expected = with_gradients(scan, inputs, (0,)), with_gradients(reference.ssm_scan, exactly(inputs), (0,))
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("on_host", [True, False], ids=["checked", "scaled"])
@pytest.mark.parametrize(("dtype", "start", "rate"), [(FP32, 1e-30, 30.0), (FP64, 1e-300, 1e6)], ids=["fp32", "fp64"])
def test_a_state_may_grow_by_more_than_its_dtype_holds(monkeypatch, on_host, dtype, start, rate):
    monkeypatch.setattr(tree, "is_transformed", lambda: not on_host)
    monkeypatch.setattr(tree, "choose_levels", lambda *costs: 6)
    inputs = unstable(make(tokens=80, dtype=dtype), rate)
    inputs["initial_state"][0, 0] = start
    state, expected = ssm_scan(**inputs, backend="torch")[1], reference.ssm_scan(**exactly(inputs))[1]
    torch.testing.assert_close(state.cpu().double(), expected, rtol=1e-5, atol=1e-6)


def test_an_unstable_mode_may_be_excited_late(scan, new):
    inputs = unstable(new(batch=1, tokens=200), 10.0)
    inputs["B"][0, 0], inputs["u"][:, :-20, 0] = 1, 0
    assert_right(scan(**inputs), inputs)


def test_a_decayed_state_keeps_its_precision(scan, new):
    inputs = new(tokens=200)
    inputs |= {"u": 0 * inputs["u"], "A": inputs["A"] - 2 * torch.eye(7).to(inputs["A"])}
    assert_right(scan(**inputs), inputs)


def test_nan_reaches_no_earlier_token_and_no_other_sequence(scan, new):
    inputs = new(tokens=70)
    clean, _ = scan(**inputs)
    inputs["u"][0, 37] = torch.nan
    y, state = scan(**inputs)
    assert_same_bits((y[0, :37], y[1]), (clean[0, :37], clean[1]))
    assert y[0, 37:].isnan().all()
    assert state.isnan().any(1).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [FP32, FP64], ids=str)
@pytest.mark.parametrize("tokens", [2048, 2051])
def test_a_dense_state_much_wider_than_the_tokens_is_lifted(tokens, dtype):
    inputs = with_tensor_step(make(tokens=tokens, N=128, kind="dense", dtype=dtype, device="cpu"))
    assert choose_lift(2, tokens, 5, 128, 3) > 1
    assert_right_with_gradients(ssm_scan, inputs | {"delta_t": inputs["delta_t"].to(dtype)})
    assert_right(ssm_scan(**unstable(inputs, 1e30)), inputs)
    inputs["A"][0, 0], inputs["u"][0, 37] = -1, torch.nan
    assert ssm_scan(**inputs)[0].isfinite().all(2).sum(1).tolist() == [37, tokens]


@pytest.mark.parametrize("tokens", [1, 13])
def test_gradcheck(tokens):
    inputs = with_tensor_step(make(tokens=tokens, D=2, N=3, P=2, dtype=FP64))
    leaves = [x.double().requires_grad_() for x in inputs.values()]

    def function(*x):
        return ssm_scan(*x[:5], initial_state=x[5])

    assert_right(ssm_scan(**inputs), inputs)
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


def test_second_derivatives_of_a_kernel(scan, new):
    def penalty(function, inputs):
        A = inputs["A"].requires_grad_()
        (gradient,) = torch.autograd.grad(function(**inputs)[0].square().sum(), A, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), A)

    assert_close(penalty(scan, new()), penalty(reference.ssm_scan, exactly(new())), 5e-5)


def test_vmap_over_matrices():
    inputs, matrices = make(), torch.stack([make(seed=seed)["A"] for seed in (1, 2)])
    results = torch.func.vmap(lambda A: ssm_scan(**inputs | {"A": A}))(matrices)
    for number, A in enumerate(matrices):
        assert_right([x[number] for x in results], inputs | {"A": A})


def test_compiled_with_changing_lengths(scan, new, compile_fully):
    compiled = compile_fully(scan, dynamic=True)
    assert_right_with_gradients(compiled, new(tokens=9))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right_with_gradients(compiled, new(tokens=12))
    assert_right(compiled(**with_tensor_step(new())), new())


def test_opcheck(new, backend):
    u, A, B, C, step, state = (x.requires_grad_() for x in with_tensor_step(new(tokens=3)).values())
    report = torch.library.opcheck(torch.ops.deltaflux.ssm_scan.default, (u, A, B, C, step, state, 0.0, backend))
    assert set(report.values()) == {"SUCCESS"}


def zeros(*shape, **options):
    return torch.zeros(shape, **{"device": DEVICE} | options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"u": zeros(21, 5)}, ValueError, "u must have shape [batch, T, D], got [21, 5]"),
        ({"u": zeros(2, 21, 5, dtype=torch.int64)}, TypeError, "u must have dtype"),
        ({"A": zeros(7)}, ValueError, "A must have shape [N, N], got [7]"),
        ({"A": zeros(7, 6)}, ValueError, "A must have shape [N, N] = [7, 7], got [7, 6]"),
        ({"A": zeros(7, 7, dtype=FP64)}, TypeError, "A must have dtype torch.float32, got torch.float64"),
        ({"B": zeros(5, 7)}, ValueError, "B must have shape [N, D] = [7, 5], got [5, 7]"),
        ({"B": zeros(7, 5, device="meta")}, ValueError, f"B must be on {DEVICE} like the other inputs, got meta"),
        ({"C": zeros(7, 3)}, ValueError, "C must have shape [P, N] = [7, 7], got [7, 3]"),
        ({"C": None}, TypeError, "C must be a tensor, got NoneType"),
        ({"initial_state": zeros(7)}, ValueError, "initial_state must have shape [batch, N] = [2, 7], got [7]"),
        ({"delta_t": zeros(21)}, ValueError, "delta_t must be a number or a tensor of one element, got shape [21]"),
        ({"delta_t": "0.1"}, TypeError, "delta_t must be a number or a tensor, got str"),
        ({"backend": "hopper"}, ValueError, "this operation does not have it"),
    ],
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        ssm_scan(**make() | change)
