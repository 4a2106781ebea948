"""A call that needs gradients gets the right ones, or an error."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cases import BF16, CASES, FP16, FP32, FP64, RAGGED, Case, assert_right, to
from deltaflux import chunk_gated_delta_rule, recurrent_gated_delta_rule, reference
from deltaflux.bench.accuracy import relative_error

HEAD_AXIS = {"q": 2, "k": 2, "v": 2, "initial_state": 1, "g": 2, "beta": 2, "A_log": 0, "dt_bias": 0}
# For q, k, v and the state, and for the gates.
TOLERANCE = {FP64: (1e-10, 1e-10), FP32: (5e-5, 2e-4), FP16: (4e-3, 1e-2), BF16: (8e-3, 2e-2)}


def gradients(function, inputs):
    leaves = {name: inputs[name].detach().requires_grad_() for name in HEAD_AXIS if inputs.get(name) is not None}
    generator = torch.Generator().manual_seed(1)
    results = [x for x in function(**inputs | leaves) if x is not None]
    loss = sum((x * torch.randn(x.shape, generator=generator).bfloat16().to(x)).sum() for x in results)
    return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True), strict=True))


def assert_right_gradients(function, inputs):
    wide = {name: x.double() for name, x in inputs.items() if name in HEAD_AXIS and x is not None}
    expected = gradients(reference.gated_delta_rule, to("cpu", inputs | wide))
    for name, actual in gradients(function, inputs).items():
        limit = TOLERANCE[inputs["v"].dtype][name not in ("q", "k", "v", "initial_state")]
        assert relative_error(actual.cpu(), expected[name], HEAD_AXIS[name]) <= limit, name


@pytest.mark.parametrize(
    "name",
    [
        *("ragged-raw-bf16", "ragged-raw-fp16", "ragged-raw-fp32", "ragged-raw-fp64", "plain-fp32", "0-tokens"),
        *("v-first", "three-to-a-group", "no-states", "rows-past-the-last-offset-fp32", "reset-fp32", "no-decay-fp32"),
    ],
)
def test_gradients(name):
    assert_right_gradients(chunk_gated_delta_rule, CASES[name].inputs())


@pytest.mark.parametrize("name", ["ragged-raw-bf16", "odd-sizes"])
def test_recurrent_gradients(name):
    assert_right_gradients(recurrent_gated_delta_rule, CASES[name].inputs())


@pytest.mark.parametrize("name", ["ragged-raw-fp32", "no-states"])
def test_compiled_gradients(name, compile_fully):
    assert_right_gradients(compile_fully(chunk_gated_delta_rule), CASES[name].inputs())


@pytest.mark.parametrize("name", HEAD_AXIS)
def test_one_input_alone_gets_its_gradient(name):
    inputs = replace(RAGGED, raw=True).inputs()
    inputs[name].requires_grad_()
    with torch.no_grad():
        chunk_gated_delta_rule(**inputs)  # A kernel's launch must not be replayed once gradients are wanted.
    chunk_gated_delta_rule(**inputs)[0].sum().backward()
    assert inputs[name].grad.abs().sum() > 0


def test_gradients_under_checkpointing():
    assert_right_gradients(partial(checkpoint, chunk_gated_delta_rule, use_reentrant=False), CASES["v-first"].inputs())


def test_forward_mode():
    inputs = Case(tokens=20, dtype=FP32).inputs()
    without_state = inputs | {"initial_state": None}  # Then the output is linear in v.
    _, tangent = torch.func.jvp(lambda v: chunk_gated_delta_rule(**inputs | {"v": v}), (inputs["v"],), (inputs["v"],))
    assert_right(tangent, without_state)
