"""What every back end promises besides accuracy."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from cases import BF16, DEVICE, FP16, FP32, PER_TOKEN, RAGGED, Case, assert_right, assert_same_bits
from deltaflux import chunk_gated_delta_rule, recurrent_gated_delta_rule
from deltaflux.ops.delta_rule import backends
from deltaflux.runtime.dispatch import why_unusable


def tokens_of(inputs, span):
    return inputs | {name: inputs[name][:, span] for name in PER_TOKEN}


def _slices_of_one_buffer(x):
    parts = torch.cat([x[name].flatten(2) for name in "qkv"], -1).split([x[name][0, 0].numel() for name in "qkv"], -1)
    halves = torch.cat([x["g"], x["beta"]], -1).chunk(2, -1)
    return {name: part.view(x[name].shape) for name, part in zip(PER_TOKEN, (*parts, *halves), strict=True)}


def _interleaved_gates(x):
    return dict(zip(("g", "beta"), torch.stack([x["g"], x["beta"]], -1).unbind(-1), strict=True))


def _each(relayout):
    return lambda x: {name: relayout(t) for name, t in x.items() if isinstance(t, torch.Tensor)}


def _axes_swapped(a, b):
    return _each(lambda t: t.transpose(a, b).contiguous().transpose(a, b) if t.dim() > 2 else t)


LAYOUTS = {
    "slices-of-one-buffer": _slices_of_one_buffer,
    "interleaved-gates": _interleaved_gates,
    "time-innermost": _axes_swapped(1, -1),
    "heads-outside-time": _axes_swapped(1, 2),
    "time-outside-batch": _axes_swapped(0, 1),
    "every-other-element": _each(lambda t: torch.stack([t, t], -1)[..., 1]),
    "unaligned-start": _each(lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)),
    "odd-row-stride": _each(lambda t: torch.nn.functional.pad(t, (0, 3))[..., :-3]),
    "padded-batch-stride": _each(lambda t: torch.cat([t, t], 1)[:, : t.shape[1]] if t.dim() > 1 else t),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [{"batch": 2}, {"offsets": (0, 3, 70)}], ids=["dense", "packed"])
def test_strides_change_nothing(run, rows, layout):
    inputs = Case(tokens=70, key_heads=2, heads=2, raw=True, **rows).inputs()
    assert_right(run(inputs | LAYOUTS[layout](inputs)), inputs)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_calls_with_the_same_shapes_do_not_mix(run, layout):
    """A later call may replay an earlier one's launches, which must follow the new tensors and their layouts."""
    for seed, relayout in enumerate((dict, LAYOUTS[layout], LAYOUTS[layout], dict)):
        inputs = Case(tokens=20, batch=2, key_heads=2, heads=2, raw=True).inputs(seed=seed)
        assert_right(run(inputs | relayout(inputs)), inputs)


def test_a_repeated_call_is_replayed(run, backend, monkeypatch):
    first, second = (Case(tokens=20, raw=True).inputs(seed=seed) for seed in range(2))
    run(first)
    if backend != "torch":
        monkeypatch.setattr(backends, "check", lambda problem: pytest.fail("validated again"))
    assert_right(run(second), second)


def test_one_tensor_as_two_arguments_and_then_two_tensors(run):
    inputs = Case(tokens=20).inputs()
    for call in (inputs | {"q": inputs["k"]}, inputs, inputs | {"q": inputs["k"]}, inputs | {"scale": 2.0}):
        assert_right(run(call), call)


def test_no_tensor_outlives_a_call(run):
    inputs = Case(tokens=20, offsets=(0, 20)).inputs()
    tensors = [weakref.ref(x) for x in (*inputs.values(), *run(inputs)) if isinstance(x, torch.Tensor)]
    del inputs
    gc.collect()
    assert [x() for x in tensors] == [None] * 9


def test_broadcast_inputs(run):
    inputs = Case(tokens=70, batch=2, key_heads=2).inputs()
    inputs |= {name: inputs[name][:1, :, :1].expand_as(inputs[name]) for name in ("q", "k", "g", "initial_state")}
    assert_right(run(inputs), inputs)


def test_inputs_are_unchanged_and_bits_repeat(run):
    inputs, copies = (replace(RAGGED, raw=True).inputs() for _ in range(2))
    assert_same_bits(run(inputs), run(inputs))
    assert_same_bits(inputs, copies)


@pytest.mark.parametrize("tokens", [0, 5])
def test_the_final_state_is_not_the_initial_one(run, tokens):
    inputs = Case(tokens=tokens).inputs()
    assert run(inputs)[1].untyped_storage().data_ptr() != inputs["initial_state"].untyped_storage().data_ptr()


def test_offsets_edited_in_place_take_effect(run):
    inputs = Case(tokens=256, offsets=(0, 64, 256)).inputs()
    assert_right(run(inputs), inputs)
    inputs["cu_seqlens"][1] = 200
    assert_right(run(inputs), inputs)


@pytest.mark.parametrize("poison", [3.0, torch.nan, torch.inf])
@pytest.mark.parametrize(("changed", "kept"), [(0, 1), (1, 0)])
def test_packed_sequences_do_not_leak(run, changed, kept, poison):
    spans = (slice(0, 5), slice(5, 12))
    inputs = Case(tokens=12, offsets=(0, 5, 12)).inputs()
    o, final_state = run(inputs)
    for name in PER_TOKEN:
        inputs[name][:, spans[changed]] *= poison
    inputs["initial_state"][changed] *= poison
    new_o, new_final_state = run(inputs)
    assert not torch.equal(new_o, o)
    assert_same_bits((new_o[:, spans[kept]], new_final_state[kept]), (o[:, spans[kept]], final_state[kept]))


@pytest.mark.parametrize("name", PER_TOKEN)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_nan_is_not_hidden(run, name, dtype):
    inputs = Case(tokens=20, dtype=dtype, raw=True).inputs()
    inputs[name][:, 7] = torch.nan
    assert run(inputs)[0][:, 7].isnan().all()


@pytest.mark.parametrize("state_v_first", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_continuing_from_the_state_equals_one_call(run, dtype, state_v_first):
    inputs = Case(tokens=119, dtype=dtype, state_v_first=state_v_first).inputs()
    state, outputs = inputs["initial_state"], []
    for start, end in ((0, 100), (100, 116), (116, 117), (117, 118), (118, 119)):
        o, state = run(tokens_of(inputs, slice(start, end)) | {"initial_state": state})
        outputs.append(o)
    assert_right((torch.cat(outputs, 1), state), inputs)


def test_a_span_without_decay_or_writes_leaves_the_state_alone(run):
    inputs = Case().inputs()
    inputs["g"].zero_()
    inputs["beta"].zero_()
    assert_same_bits(run(inputs)[1], inputs["initial_state"])


def test_alternating_dtypes_keep_earlier_results(run):
    calls = [Case(tokens=70, dtype=dtype).inputs(seed=seed) for seed in range(2) for dtype in (BF16, FP16)]
    for result, inputs in zip([run(inputs) for inputs in calls], calls, strict=True):
        assert_right(result, inputs)


@pytest.mark.parametrize("chunk_size", [1, 17, 4096])
def test_chunk_size_changes_nothing(backend, chunk_size):
    inputs = Case(tokens=70).inputs() | {"backend": backend}
    assert_same_bits(chunk_gated_delta_rule(**inputs, chunk_size=chunk_size), chunk_gated_delta_rule(**inputs))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast(DEVICE.type, BF16)])
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_modes_change_nothing(run, dtype, mode):
    inputs = Case(tokens=70, dtype=dtype).inputs()
    with mode():
        result = run(inputs)
    assert_same_bits(result, run(inputs))


def test_a_short_call_goes_token_by_token():
    if reason := why_unusable("triton", DEVICE):
        pytest.skip(reason)
    inputs = Case(tokens=3).inputs() | {"backend": None if DEVICE.type == "cuda" else "triton"}
    assert_same_bits(chunk_gated_delta_rule(**inputs), recurrent_gated_delta_rule(**inputs))


def test_autocast_narrows_mixed_inputs(backend):
    inputs = Case(tokens=70).inputs() | {"backend": backend}
    with torch.autocast(DEVICE.type, BF16):
        result = chunk_gated_delta_rule(**inputs | {"q": inputs["q"].float(), "k": inputs["k"].float()})
    assert_same_bits(result, chunk_gated_delta_rule(**inputs))
