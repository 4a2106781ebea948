"""What only a GPU can show of the convolution and the norm: graphs, large offsets, races and device assertions."""

import subprocess
import sys

import pytest
import torch

from cases import BF16, DEVICE, assert_same_bits
from deltaflux import causal_conv1d, causal_conv1d_update, gated_rms_norm
from deltaflux.ops.causal_conv.reference import causal_conv1d as definition
from pointwise import assert_rounded, with_gradients
from test_causal_conv import LARGE, compare, make, step

pytestmark = pytest.mark.gpu


def test_repeats_give_the_same_bits():
    def block(**inputs):
        y = causal_conv1d(**inputs)[0].unflatten(2, (-1, 8))
        return gated_rms_norm(y, y.flip(1), inputs["bias"][:8])

    inputs = make(**LARGE)
    first = with_gradients(block, inputs)
    for _ in range(3):
        assert_same_bits(with_gradients(block, inputs), first)


@pytest.mark.parametrize("history", [3, 4])
def test_many_updates_in_place(history):
    inputs = make(batch=64, tokens=40, channels=2056, history=history)
    state = inputs["initial_state"].clone()
    pieces = [step(causal_conv1d_update, inputs | {"x": x}, state) for x in inputs["x"].split([1] * 8 + [2, 30], 1)]
    assert_rounded((torch.cat(pieces, 1), state), definition(**inputs))


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_graph_follows_new_offsets(backend):
    inputs, graph = make(tokens=200, offsets=(0, 5, 200)), torch.cuda.CUDAGraph()
    causal_conv1d(**inputs, backend=backend)
    with torch.cuda.graph(graph):
        results = causal_conv1d(**inputs, backend=backend)
    inputs["cu_seqlens"].copy_(torch.tensor([3, 150, 180]))
    graph.replay()
    assert_rounded(results, definition(**inputs))


def test_new_sizes_compile_nothing(monkeypatch):
    from deltaflux.runtime.launch import Launch

    def run(batch, tokens):
        inputs = make(batch, tokens)
        compare(causal_conv1d, inputs)
        step(causal_conv1d_update, inputs, inputs["initial_state"])
        with_gradients(gated_rms_norm, {"x": inputs["x"], "gate": inputs["x"] + 1, "weight": inputs["bias"]})

    run(1, 1)
    monkeypatch.setattr(Launch, "compile", lambda self: pytest.fail("compiled again"))
    for batch, tokens in ((1, 16), (3, 77), (16, 1000)):
        run(batch, tokens)


@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements():
    inputs = make(tokens=300, channels=8192, history=None, output_final_state=False)
    x = torch.zeros(1, 2**18 + 300, 8192, dtype=BF16, device=DEVICE)
    x[:, -300:] = inputs["x"]

    def tail(x):
        x = x.detach().requires_grad_()
        y = causal_conv1d(**inputs | {"x": x})[0].unflatten(2, (64, 128))
        y = gated_rms_norm(y, x.view_as(y))
        return y.detach()[:, -290:].clone(), torch.autograd.grad(y, x, y.detach())[0][:, -290:].clone()

    assert_same_bits(tail(x), tail(inputs["x"]))
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("causal_conv1d(x, x[0], cu_seqlens=index([0, 10**6]))", "cu_seqlens must not decrease"),
        ("causal_conv1d_update(x, x.clone(), x[0], state_indices=index([10**6]))", "less than the number of slots"),
    ],
    ids=["offsets", "slot"],
)
def test_bad_indices_fail_a_device_assertion(call, message):
    """A failed assertion ends the CUDA context, so it gets a process of its own."""
    program = "import torch; from deltaflux import *; torch.set_default_device('cuda')\n"
    program += f"x, index = torch.ones(1, 4, 4), torch.tensor\n{call}\ntorch.cuda.synchronize()"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert process.returncode != 0
    assert message in process.stdout + process.stderr
