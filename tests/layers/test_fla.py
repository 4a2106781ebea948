"""FLA's signatures, and FLA itself with deltaflux as its back end."""

import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch

from cases import BF16, DEVICE, FP16, FP32, PER_TOKEN, Case, assert_right, assert_same_bits, error_of
from deltaflux.integrations import fla as ours
from deltaflux.integrations.fla import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from deltaflux.nn import GatedDeltaNet

pytestmark = pytest.mark.xdist_group("fla")
forms = pytest.mark.parametrize("function", [chunk_gated_delta_rule, fused_recurrent_gated_delta_rule])
PLAIN = Case(tokens=20, batch=2, dtype=FP32)
PACKED = Case(tokens=20, offsets=(0, 7, 7, 18), dtype=FP32, raw=True, state_v_first=True)


@forms
@pytest.mark.parametrize("case", [PLAIN, PACKED], ids=["plain", "packed"])
def test_results(function, case):
    inputs = case.inputs() | {"scale": 0.3, "allow_neg_eigval": case.raw}
    assert_right(function(**inputs, cu_seqlens_cpu=None, chunk_size=32), inputs)


def test_positional_arguments_are_in_each_forms_own_order():
    inputs = PLAIN.inputs()
    q, k, v, g, beta = (inputs[name] for name in PER_TOKEN)
    assert_right(chunk_gated_delta_rule(q, k, v, g, beta, None, inputs["initial_state"], True), inputs)
    assert_right(
        fused_recurrent_gated_delta_rule(q, k, v, g, None, None, beta, None, inputs["initial_state"], 1), inputs
    )


@forms
def test_what_fla_lets_pass(function):
    """Mixed dtypes, None for a flag, and the gate's parameters without the gate."""
    inputs = PLAIN.inputs()
    inputs["v"] = inputs["v"].half()
    o, state = function(**inputs | {"output_final_state": None, "A_log": inputs["g"][0, 0]})
    assert (o.dtype, state) == (FP32 if function is chunk_gated_delta_rule else FP16, None)
    assert error_of((o, None), inputs) < 2e-3


def test_the_recurrent_form_needs_no_gates():
    inputs = PLAIN.inputs()
    result = fused_recurrent_gated_delta_rule(**inputs | {"g": None, "beta": None})
    assert_right(result, inputs | {"g": 0 * inputs["g"], "beta": torch.ones_like(inputs["g"])})


@pytest.mark.parametrize("case", [PLAIN, PACKED], ids=["plain", "packed"])
def test_gates_for_each_value_channel(case):
    """The state's columns are independent, so each is the plain rule with its own gate and beta."""
    inputs = case.inputs()
    v, axis = inputs["v"], 2 if case.state_v_first else 3
    gv, beta = -0.1 * torch.rand_like(v), torch.rand_like(v)
    o, state = fused_recurrent_gated_delta_rule(**inputs | {"gv": gv, "beta": beta})
    if case.raw:
        g = -inputs.pop("A_log").exp() * torch.nn.functional.softplus(inputs["g"] + inputs.pop("dt_bias"))
        inputs |= {"g": g, "use_gate_in_kernel": False}
    for c in (0, 5):
        column = {"v": v[..., c : c + 1], "g": inputs["g"] + gv[..., c], "beta": beta[..., c]}
        column["initial_state"] = inputs["initial_state"].narrow(axis, c, 1)
        assert error_of((o[..., c : c + 1], state.narrow(axis, c, 1)), inputs | column) < 1e-5


def test_gates_for_each_key_channel():
    inputs = PLAIN.inputs()
    gk = -0.1 * torch.rand(*inputs["g"].shape, PLAIN.keys, device=DEVICE)
    equal = gk[..., :1].expand_as(gk)
    assert_right(fused_recurrent_gated_delta_rule(**inputs, gk=equal), inputs | {"g": inputs["g"] + gk[..., 0]})
    _, state = fused_recurrent_gated_delta_rule(**inputs | {"g": None, "gk": gk, "beta": 0 * inputs["beta"]})
    torch.testing.assert_close(state, inputs["initial_state"] * gk.sum(1).exp()[..., None])


@forms
def test_the_deprecated_name_of_the_layout(function):
    inputs = PACKED.inputs()
    with pytest.warns(DeprecationWarning, match="state_v_first") as caught:
        result = function(**inputs | {"state_v_first": False}, transpose_state_layout=True)
    assert caught[0].filename == __file__
    assert_right(result, inputs)


def bad_calls():
    """A function's name, what is wrong, the error, and part of its message. FLA raises the same errors."""
    chunk, recurrent = "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"
    q, offsets = PLAIN.inputs()["q"], torch.tensor([0, 5, 20], device=DEVICE)
    one_row = {name: x[:1] for name, x in PLAIN.inputs().items() if name in (*PER_TOKEN, "initial_state")}
    for name in (chunk, recurrent):
        yield name, {"cu_seqlens": offsets}, ValueError, "B = 1"
        yield name, one_row | {"cu_seqlens": offsets}, ValueError, "initial_state"
        yield name, {"allow_neg_eigval": True}, ValueError, "use_beta_sigmoid_in_kernel"
        yield name, {"state_v_first": True, "transpose_state_layout": True}, ValueError, "only one"
        yield name, {"use_gate_in_kernel": True}, AssertionError if name == chunk else ValueError, "A_log"
    yield chunk, {"q": q.repeat(1, 1, 2, 1)}, ValueError, "k must have shape"
    yield chunk, {"q": q.repeat(1, 1, 3, 1), "k": q.repeat(1, 1, 3, 1)}, ValueError, "multiple of the 3 heads"
    yield chunk, {"chunk_size": 128}, ValueError, "16, 32 or 64"
    yield chunk, {"head_first": False}, DeprecationWarning, "head_first"
    yield recurrent, {"use_gate_in_kernel": True, "A_log": q[0, :2, 0, 0], "g": None}, ValueError, "raw g"


def test_errors():
    for name, changes, error, message in bad_calls():
        with pytest.raises(error, match=message):
            getattr(ours, name)(**PLAIN.inputs() | changes)
    with pytest.raises(ValueError, match=r"gk must have shape \[B, T, HV, K\]"):
        fused_recurrent_gated_delta_rule(**PLAIN.inputs(), gk=PLAIN.inputs()["g"])


@forms
def test_nothing_is_ignored(function):
    with pytest.raises(NotImplementedError, match="cp_context"):
        function(**PLAIN.inputs(), cp_context=SimpleNamespace(layout="zigzag"))
    with pytest.raises(TypeError, match="use_gate_in_kernal"):
        function(**PLAIN.inputs(), use_gate_in_kernal=True)


@forms
def test_compiled(function, compile_fully):
    inputs = PACKED.inputs()
    assert_right(compile_fully(function)(**inputs), inputs)


@pytest.mark.gpu
@forms
def test_both_layouts_of_the_state_agree_closely_in_float16(function):
    """FLA's tests allow them a difference of 1e-4, which is less than one rounding."""
    inputs, results = Case(tokens=300, batch=2, keys=128, values=128, dtype=FP16).inputs(), []
    leaves = [inputs[name].requires_grad_() for name in (*PER_TOKEN, "initial_state")]
    for v_first in (False, True):
        initial = leaves[-1].mT.contiguous() if v_first else leaves[-1]
        o, state = function(**inputs | {"initial_state": initial, "state_v_first": v_first})
        state = state.mT if v_first else state
        loss = (o * leaves[2].detach()).sum(dtype=FP32) + (state * leaves[-1].detach()).sum()
        results.append([o, state, *torch.autograd.grad(loss, leaves)])
    for x, y in zip(*results, strict=True):
        assert (x.float() - y).norm() <= 1e-4 * y.float().norm()


@pytest.fixture
def fla():
    """FLA's module of the gated delta rule."""
    yield pytest.importorskip("fla.ops.gated_delta_rule")
    ours.unregister()


def test_the_signatures_and_errors_are_flas(fla):
    for name in ("chunk_gated_delta_rule", "chunk_gdn", "fused_recurrent_gated_delta_rule", "fused_recurrent_gdn"):
        signatures = [inspect.signature(getattr(module, name)).parameters.values() for module in (ours, fla)]
        mine, theirs = ([(p.name, p.kind, p.default) for p in signature] for signature in signatures)
        assert [*mine[: len(theirs) - 1], mine[-1]] == theirs  # FLA 0.6.0 has fewer options before **kwargs.
    for name, changes, error, _ in bad_calls():
        with pytest.raises(error):
            getattr(fla, name)(**PLAIN.inputs() | changes)


def test_intermediate_states_are_refused():
    with pytest.raises(NotImplementedError, match="return_intermediate_states must be False"):
        ours.chunk_gated_delta_rule(**PLAIN.inputs(), return_intermediate_states=True)


def test_registering_takes_both_forms(fla):
    inputs, launch = PACKED.inputs(), fla.fused_recurrent.fused_recurrent_gated_delta_rule_fwd
    ours.register()
    ours.register()
    assert_same_bits(fla.chunk_gated_delta_rule(**inputs), chunk_gated_delta_rule(**inputs))
    assert_same_bits(fla.fused_recurrent_gated_delta_rule(**inputs), fused_recurrent_gated_delta_rule(**inputs))
    with pytest.raises(AssertionError, match="not supported for CP"):  # FLA's own words: the call stayed with it.
        fla.chunk_gated_delta_rule(**inputs, cp_context=SimpleNamespace(layout="zigzag"))
    with pytest.raises(ValueError, match="for Gated Delta Rule"):
        fla.chunk_gated_delta_rule(**inputs, use_cache=True, chunk_size=1)
    ours.unregister()
    assert fla.fused_recurrent.fused_recurrent_gated_delta_rule_fwd is launch
    with pytest.raises(ValueError, match="for Gated Delta Rule"):
        fla.chunk_gated_delta_rule(**inputs, chunk_size=1)


@pytest.mark.usefixtures("fla")
def test_registering_where_it_would_have_no_effect(monkeypatch):
    monkeypatch.setenv("FLA_DISABLE_BACKEND_DISPATCH", "1")
    with pytest.raises(RuntimeError, match="FLA_DISABLE_BACKEND_DISPATCH"):
        ours.register()
    monkeypatch.setattr(importlib.import_module("fla"), "__version__", "0.5.2")
    with pytest.raises(RuntimeError, match=r"0\.6 or newer, got 0\.5\.2"):
        ours.register()


def both_layers(**options):
    sizes = {"hidden_size": 64, "expand_v": 2, "head_dim": 32, "num_heads": 2, "num_v_heads": 4} | options
    torch.manual_seed(0)
    theirs, layer = pytest.importorskip("fla.layers").GatedDeltaNet(**sizes), GatedDeltaNet(**sizes)
    torch.nn.init.uniform_(theirs.A_log, -3, 0)
    torch.nn.init.uniform_(theirs.o_norm.weight, 0.5, 1.5)
    layer.load_state_dict(theirs.state_dict())
    return theirs.to(DEVICE), layer.to(DEVICE)


@pytest.mark.usefixtures("fla")
@pytest.mark.filterwarnings("ignore:ShortConvolution")
@pytest.mark.parametrize("options", [{}, {"conv_bias": True}, {"use_gate": False, "use_short_conv": False}])
def test_the_layers_load_each_others_weights(options):
    theirs, layer = both_layers(**options)
    assert_same_bits(theirs.state_dict(), layer.state_dict())
    assert [name for name, _ in theirs.named_parameters()] == [name for name, _ in layer.named_parameters()]


@pytest.mark.gpu
@pytest.mark.usefixtures("fla")
@torch.no_grad()
def test_flas_layer_gives_the_same_outputs():
    theirs, layer = (x.to(BF16).eval() for x in both_layers(conv_bias=True))
    x = torch.randn(2, 100, 64, device=DEVICE, dtype=BF16)
    expected, outputs = layer(x).float(), [theirs(x[:, :60])[0]]  # A short call takes FLA's own recurrent kernel.
    ours.register()
    for y in (*outputs, theirs(x[:, :60])[0], theirs(x)[0]):
        assert (y - expected[:, : y.shape[1]]).norm() < 2e-2 * y.float().norm()
