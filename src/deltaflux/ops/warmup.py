"""Compile a served layer's kernels ahead of time, by making each kind of call on a batch of padding."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.causal_conv.api import causal_conv1d_update
from deltaflux.ops.delta_rule.api import decode_gated_delta_rule, prefill_gated_delta_rule
from deltaflux.ops.delta_rule.cache import DecodeCache
from deltaflux.ops.drafts.api import commit_drafts
from deltaflux.ops.drafts.problem import Drafts
from deltaflux.ops.gated_rms_norm.api import gated_rms_norm
from deltaflux.runtime.checks import FLOATS, INDICES, check_rank, check_tensor
from deltaflux.runtime.pools import Checkpoints, Slots, as_slots


def _one(x: Any, value: int) -> Any:
    """A batch of one that stands for these indices."""
    return x.new_full((1, *x.shape[1:]), value) if isinstance(x, Tensor) else x


def _padding(slots: Slots) -> Slots:
    return Slots(_one(slots.read, -1), _one(slots.write, -1), _one(slots.fresh, 0), slots.padding)


def _no_drafts(drafts: Drafts | None) -> Drafts | None:
    return drafts and Drafts(_one(drafts.parents, -1), _one(drafts.slots, -1), drafts.states, _one(drafts.resume, 0))


def _zeros(pool: Tensor, key_heads: int, dtype: torch.dtype, gate_dtypes: Any, options: dict[str, Any]) -> list[Tensor]:
    """q, k, v, g and beta of one token."""
    check_rank("state", check_tensor("state", pool, FLOATS), "[slots, HV, K, V]", 4)
    _, heads, keys, values = (pool.mT if options.get("state_v_first") else pool).shape
    raw = (options.get("use_gate_in_kernel"), options.get("use_beta_sigmoid_in_kernel"))
    rows = [pool.new_zeros(1, 1, *x, dtype=dtype) for x in ((key_heads, keys), (key_heads, keys), (heads, values))]
    gate_dtypes = gate_dtypes or [dtype if x else torch.float32 for x in raw]
    return rows + [pool.new_zeros(1, 1, heads, dtype=x) for x in gate_dtypes]


def _steps(
    step: Callable[..., Tensor],
    state: Tensor | DecodeCache,
    slots: Slots,
    offsets: Tensor | None,
    drafts: Drafts | None,
    backend: str | None,
) -> None:
    """Decode or the convolution's update: dense and packed, without drafts and with them, and their commit."""
    own, accepted = slots._replace(write=None), torch.zeros_like(slots.read)
    for packing in (None,) if offsets is None else (None, offsets):
        call = partial(step, state=state, cu_seqlens=packing, backend=backend)
        call(state_indices=own if isinstance(state, DecodeCache) else slots)
        if drafts is not None:
            call(state_indices=own, drafts=drafts)
    if isinstance(state, DecodeCache):
        state.commit(accepted, own, backend=backend)
    elif drafts is not None and drafts.slots is not None:
        commit_drafts(state, accepted, drafts, state_indices=own, backend=backend)


@torch.no_grad()
def warmup(
    state: Tensor | DecodeCache,
    key_heads: int,
    dtype: torch.dtype,
    *,
    state_indices: Tensor | Slots,
    cu_seqlens: Tensor | None = None,
    checkpoints: Checkpoints | None = None,
    drafts: Drafts | None = None,
    gate_dtypes: tuple[torch.dtype, torch.dtype] | None = None,
    conv_state: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    conv_drafts: Drafts | None = None,
    norm_weight: Tensor | None = None,
    **options: Any,
) -> None:
    """Compile all that a layer needs to prefill, decode and verify drafts, at any batch size and length.

    Pass the tensors that the layer will pass, or any with their dtypes and layouts. No state changes, and the values
    of indices are not read.

    Args:
        state: the pool, or its `DecodeCache`.
        key_heads, dtype: H, and the dtype of q, k and v.
        state_indices, cu_seqlens: those of prefill. Decode is also compiled with `read` alone, and dense.
        checkpoints, drafts: the calls are compiled with these and without.
        gate_dtypes: those of g and beta. By default a raw one has `dtype`, and any other is float32.
        conv_state, conv_weight, conv_bias, conv_drafts: for `causal_conv1d_update` with SiLU.
        norm_weight: for `gated_rms_norm` with SiLU.
        options: those that prefill and decode share, such as `state_v_first` and `A_log`.
    """
    full, backend = _padding(as_slots(state_indices)), options.pop("backend", None)
    plain = Slots(check_tensor("state_indices", full.read, INDICES), padding=full.padding)
    offsets = None if cu_seqlens is None else check_tensor("cu_seqlens", cu_seqlens, INDICES).new_zeros(2)
    other = None if backend == "hopper" else backend  # That one has only prefill.
    pool = state.flush(plain, backend=other) if isinstance(state, DecodeCache) else state
    q, k, v, g, beta = _zeros(pool, key_heads, dtype, gate_dtypes, options)
    prefill = partial(prefill_gated_delta_rule, q, k, v, g, beta, state, cu_seqlens=offsets, backend=backend, **options)
    prefill(state_indices=full)
    if checkpoints is not None:
        kept = Checkpoints(checkpoints.states, _one(checkpoints.tokens, 0), _one(checkpoints.slots, -1))
        prefill(state_indices=full, checkpoints=kept)
    for slots in (plain,) if full.write is None and full.fresh is None else (full, plain):
        decode = partial(decode_gated_delta_rule, q, k, v, g, beta, **options)
        _steps(decode, state, slots, offsets, _no_drafts(drafts), other)
        if conv_state is not None:
            weight = check_tensor("conv_weight", conv_weight, FLOATS)
            x = v.new_zeros(1, 1, len(weight))
            convolve = partial(causal_conv1d_update, x, weight=weight, bias=conv_bias, activation="silu")
            _steps(convolve, conv_state, slots, offsets, _no_drafts(conv_drafts), other)
    if norm_weight is not None:
        gated_rms_norm(v, torch.zeros_like(v), norm_weight, backend=other)
