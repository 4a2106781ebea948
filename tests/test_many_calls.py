"""A server's life: 10,000 calls with changing lengths neither compile nor grow memory."""

import gc
import random
import sys
from dataclasses import replace
from itertools import accumulate

import pytest
import torch

import deltaflux
from cases import CASES, DEVICE, PER_TOKEN
from deltaflux.runtime.replay import _CAPACITY, recordings

pytestmark = pytest.mark.gpu
MOST_TOKENS, MOST_SEQUENCES = 20_000, 40


def _rule(backend, trains):
    whole = replace(CASES["ragged-raw-bf16"], tokens=MOST_TOKENS, offsets=tuple(range(MOST_SEQUENCES + 1))).inputs()

    def call(offsets):
        inputs = whole | {name: whole[name][:, : offsets[-1]].detach().requires_grad_(trains) for name in PER_TOKEN}
        inputs |= {"initial_state": whole["initial_state"][: len(offsets) - 1]}
        inputs |= {"cu_seqlens": torch.tensor(offsets, device=DEVICE)}
        o, _ = deltaflux.chunk_gated_delta_rule(**inputs, backend=backend)
        if trains:
            o.backward(o.detach())

    return call


def _around_the_rule():
    x, weight = torch.randn(1, MOST_TOKENS, 128, device=DEVICE).bfloat16(), torch.randn(128, 4, device=DEVICE)
    A, rates = -torch.eye(64, device=DEVICE), torch.zeros(128, device=DEVICE)
    deltaflux.ssm_scan(A[:1, None] + 0, A, A + 0, A + 0)  # One token has a kernel of its own, compiled on first use.

    def call(offsets):
        y, _ = deltaflux.causal_conv1d(x[:, : offsets[-1]], weight, cu_seqlens=torch.tensor(offsets, device=DEVICE))
        g, _ = deltaflux.gated_delta_gates(y, deltaflux.gated_rms_norm(y, y.neg()), rates, None)
        deltaflux.ssm_scan(g[:, :, :64].contiguous(), A, A + 0, A + 0)

    return call


WORK = {
    "prefill": lambda: _rule(None, trains=False),
    "prefill-triton": lambda: _rule("triton", trains=False),
    "training": lambda: _rule(None, trains=True),
    "others": _around_the_rule,
}


def _in_use():
    """Bytes on the GPU, and blocks of Python's allocator beside the recordings, whose number is capped."""
    assert len(recordings) <= _CAPACITY
    recordings.clear()
    gc.collect()
    return torch.cuda.memory_allocated(), sys.getallocatedblocks()


@pytest.mark.parametrize("work", WORK)
def test_changing_lengths_neither_compile_nor_grow_memory(work, monkeypatch):
    from deltaflux.runtime.launch import Launch

    call, generator = WORK[work](), random.Random(0)

    def serve(calls):
        for _ in range(calls):
            sequences = round(MOST_SEQUENCES ** generator.random())
            lengths = [int((MOST_TOKENS / sequences) ** generator.random()) for _ in range(sequences)]
            call([0, *accumulate(lengths)])

    call([0, 300])
    monkeypatch.setattr(Launch, "compile", lambda launch: pytest.fail(f"{launch.kernel} compiled {launch.constants}"))
    serve(1000)
    gpu_bytes, blocks = _in_use()
    serve(9000)
    gpu_bytes_after, blocks_after = _in_use()
    assert gpu_bytes_after <= gpu_bytes
    assert blocks_after - blocks < 2000  # One object for each call would be 9,000.
