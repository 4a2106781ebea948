"""Bad input raises before anything runs, and the message names the cause."""

import re

import pytest
import torch

from cases import DEVICE, FP16, FP32, FP64, Case, assert_same_bits, zeros
from deltaflux import chunk_gated_delta_rule, recurrent_gated_delta_rule
from deltaflux.runtime.dispatch import why_unusable

SMALL = Case(tokens=10, key_heads=2, heads=4, keys=8, values=16)


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


BAD = [
    ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
    ({"g": None}, TypeError, "g must be a tensor, got NoneType"),
    ({"beta": zeros(1, 10, 4, dtype=torch.int64)}, TypeError, "beta must have dtype torch.float32 or"),
    ({"v": zeros(1, 10, 4, 16, dtype=FP16)}, TypeError, "got torch.bfloat16, torch.bfloat16 and torch.float16"),
    ({"k": zeros(1, 10, 2, 8).to("meta")}, ValueError, f"k must be on {DEVICE} like the other inputs, got meta"),
    ({"q": zeros(10, 2, 8)}, ValueError, "q must have shape [B, T, H, K], got [10, 2, 8]"),
    ({"k": zeros(1, 10, 2, 4)}, ValueError, "k must have shape [B, T, H, K] = [1, 10, 2, 8], got [1, 10, 2, 4]"),
    ({"v": zeros(1, 9, 4, 16)}, ValueError, "v must have shape [B, T, HV, V] = [1, 10, 4, 16], got [1, 9, 4, 16]"),
    ({"q": zeros(1, 10, 3, 8), "k": zeros(1, 10, 3, 8)}, ValueError, "multiple of the 3 heads of q and k, got 4"),
    ({"q": zeros(1, 10, 2, 0), "k": zeros(1, 10, 2, 0)}, ValueError, "H, K, HV and V must be positive"),
    ({"g": zeros(1, 10, 3)}, ValueError, "g must have shape [B, T, HV] = [1, 10, 4], got [1, 10, 3]"),
    ({"beta": zeros(1, 10, 4, 1)}, ValueError, "beta must have shape [B, T, HV]"),
    ({"initial_state": zeros(1, 4, 16, 8)}, ValueError, "[N, HV, K, V] = [1, 4, 8, 16], got [1, 4, 16, 8]"),
    ({"state_v_first": True}, ValueError, "[N, HV, V, K] = [1, 4, 16, 8], got [1, 4, 8, 16]"),
    ({"initial_state": 0.0}, TypeError, "initial_state must be a tensor, got float"),
    ({"cu_seqlens": offsets(0, 4, 10)}, ValueError, "initial_state must have shape [N, HV, K, V] = [2, 4, 8, 16]"),
    ({"cu_seqlens": [0, 10]}, TypeError, "cu_seqlens must be a tensor, got list"),
    ({"cu_seqlens": offsets(0, 10).float()}, TypeError, "cu_seqlens must have dtype torch.int32 or torch.int64"),
    ({"cu_seqlens": offsets(0, 10)[None]}, ValueError, "cu_seqlens must have shape [N + 1], got [1, 2]"),
    ({"cu_seqlens": offsets()}, ValueError, "cu_seqlens must have shape [N + 1], got [0]"),
    ({"use_gate_in_kernel": True}, ValueError, "needs A_log"),
    ({"use_gate_in_kernel": True, "A_log": zeros(2)}, ValueError, "A_log must have shape [HV] = [4], got [2]"),
    ({"dt_bias": zeros(4)}, ValueError, "dt_bias is used only with use_gate_in_kernel=True"),
    ({"allow_neg_eigval": True}, ValueError, "needs use_beta_sigmoid_in_kernel=True"),
    ({"output_final_state": zeros(1)}, TypeError, "output_final_state must be True or False, got Tensor"),
    ({"scale": zeros(1)}, TypeError, "scale must be a number or None, got Tensor"),
    ({"scale": [1.0]}, TypeError, "scale must be a number or None, got list"),
    ({"chunk_size": 0}, ValueError, "chunk_size must be a positive integer, got 0"),
    ({"chunk_size": 2.5}, TypeError, "chunk_size must be a positive integer, got float"),
    ({"backend": "cuda"}, ValueError, "backend must be None or one of 'hopper', 'triton', 'cpu', 'torch', got 'cuda'"),
    ({"head_first": False}, TypeError, "head_first"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[f"{n}-{'-'.join(b[0])}" for n, b in enumerate(BAD)])
@pytest.mark.parametrize("function", [chunk_gated_delta_rule, recurrent_gated_delta_rule])
def test_bad_argument(function, change, error, message):
    if "chunk_size" in change and function is recurrent_gated_delta_rule:
        error, message = TypeError, "chunk_size"
    function(**SMALL.inputs())  # What a good call leaves behind must not let a bad one through.
    inputs = SMALL.inputs()
    with pytest.raises(error, match=re.escape(message)):
        function(**inputs | change)
    assert_same_bits(inputs, SMALL.inputs())


def test_packed_sequences_need_a_batch_of_one():
    with pytest.raises(ValueError, match="packed into B = 1, got B = 2"):
        chunk_gated_delta_rule(**Case(batch=2).inputs(), cu_seqlens=offsets(0, 5, 10))


@pytest.mark.parametrize("values", [(0, 7, 5), (0, 5, 11), (-1, 5, 10)])
@pytest.mark.parametrize("backend", [None, "triton"])
def test_bad_offsets_on_the_cpu(backend, values):
    if backend and (reason := why_unusable(backend, torch.device("cpu"))):
        pytest.skip(reason)
    with pytest.raises(ValueError, match="cu_seqlens must not decrease, and must lie between 0 and T = 10"):
        chunk_gated_delta_rule(**Case(tokens=10, offsets=values).inputs("cpu"), backend=backend)


@pytest.mark.parametrize(
    ("backend", "case", "reason"),
    [
        ("triton", Case(dtype=FP64), "got torch.float64"),
        ("triton", Case(keys=264), "K up to 256, got 264"),
        ("hopper", Case(dtype=FP32), "got torch.float32"),
        ("hopper", Case(keys=100), "multiples of 8, got K = 100"),
    ],
)
def test_a_named_back_end_gives_its_reason(backend, case, reason):
    reason = why_unusable(backend, DEVICE) or reason
    with pytest.raises(ValueError, match=f"backend='{backend}' cannot run this call: .*{re.escape(reason)}"):
        chunk_gated_delta_rule(**case.inputs(), backend=backend)
