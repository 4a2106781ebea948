"""FLA's two functions. They take what FLA takes, and raise the types of error that it raises."""

import warnings
from typing import Any

import torch
from torch import Tensor

from deltaflux.integrations.fla import channels, context
from deltaflux.ops.delta_rule import api
from deltaflux.ops.delta_rule.problem import Problem

CHUNK_KEYWORDS = frozenset({"use_gate_in_kernel", "A_log", "dt_bias", "chunk_size", "transpose_state_layout"})
# The last three only plan chunks, and callers pass one set of arguments to both forms.
_RECURRENT_KEYWORDS = frozenset({"transpose_state_layout", "chunk_size", "cu_seqlens_cpu", "chunk_indices"})


def _read_keywords(kwargs: dict[str, Any], known: frozenset[str], state_v_first: bool) -> bool:
    """Refuse what would be ignored, and return the states' layout, which has a deprecated second name."""
    if kwargs.pop("cp_context", None) is not None:
        raise NotImplementedError("cp_context must be None in the recurrent form: use chunk_gated_delta_rule")
    if unknown := [name for name in kwargs if name not in known]:
        raise TypeError(f"got keyword arguments that would have no effect: {', '.join(unknown)}")
    if "transpose_state_layout" not in kwargs:
        return bool(state_v_first)
    if state_v_first:
        raise ValueError("transpose_state_layout is the deprecated name of state_v_first, so pass only one of them")
    warnings.warn("transpose_state_layout is deprecated: use state_v_first", DeprecationWarning, stacklevel=3)
    return bool(kwargs["transpose_state_layout"])


def _one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """FLA takes a mixture. Under autocast, deltaflux does too."""
    if q.dtype == k.dtype == v.dtype or torch.is_autocast_enabled(q.device.type):
        return q, k, v
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def _gate_options(raw_g: bool, A_log: Any, dt_bias: Any, raw_beta: bool, allow_neg_eigval: bool) -> dict[str, Any]:
    return {
        "use_gate_in_kernel": bool(raw_g),
        "A_log": A_log if raw_g else None,
        "dt_bias": dt_bias if raw_g else None,
        "use_beta_sigmoid_in_kernel": bool(raw_beta),
        "allow_neg_eigval": bool(allow_neg_eigval),
    }


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`deltaflux.chunk_gated_delta_rule`, with an output of q's dtype.

    `cu_seqlens_cpu` and `chunk_indices` repeat what `cu_seqlens` says, and the last three options only tune how FLA
    runs, so none of them is read. `kwargs` may hold `use_gate_in_kernel`, `A_log`, `dt_bias`, `chunk_size` and
    `transpose_state_layout`. A `cp_context` of contiguous shards takes the place of `cu_seqlens`.
    """
    if return_intermediate_states:
        raise NotImplementedError("return_intermediate_states must be False: deltaflux.chunk_fwd_h gives those states")
    if "head_first" in kwargs:
        raise DeprecationWarning("head_first is no longer an argument: tensors are [B, T, H, ...]")
    state_v_first = _read_keywords(kwargs, CHUNK_KEYWORDS, state_v_first)
    if kwargs.get("chunk_size", 64) not in (16, 32, 64):
        raise ValueError(f"chunk_size must be 16, 32 or 64, got {kwargs['chunk_size']}")
    raw_g, A_log = kwargs.get("use_gate_in_kernel", False), kwargs.get("A_log")
    if raw_g and A_log is None:
        raise AssertionError("use_gate_in_kernel=True needs A_log of shape [HV], got None")
    options: dict[str, Any] = {
        **_gate_options(raw_g, A_log, kwargs.get("dt_bias"), use_beta_sigmoid_in_kernel, allow_neg_eigval),
        "scale": scale,
        "initial_state": initial_state,
        "output_final_state": bool(output_final_state),
        "use_qk_l2norm_in_kernel": bool(use_qk_l2norm_in_kernel),
        "state_v_first": state_v_first,
    }
    if cp_context is None:
        o, final_state = api.chunk_gated_delta_rule(*_one_dtype(q, k, v), g, beta, **options, cu_seqlens=cu_seqlens)
    else:
        o, final_state = context.run(cp_context, Problem(*_one_dtype(q, k, v), g, beta, **options))
    return o.to(q.dtype), final_state


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`deltaflux.recurrent_gated_delta_rule`, with an output of v's dtype. g defaults to zeros and beta to ones.

    The logarithms of a decay for each channel, gk [B, T, HV, K] and gv [B, T, HV, V], and a beta of shape
    [B, T, HV, V], run as a slow loop of PyTorch operations.
    """
    state_v_first = _read_keywords(kwargs, _RECURRENT_KEYWORDS, state_v_first)
    if use_gate_in_kernel and g is None:
        raise ValueError("use_gate_in_kernel=True needs the raw g of shape [B, T, HV], got None")
    g = v.new_zeros(v.shape[:3]) if g is None else g
    beta = v.new_ones(v.shape[:3]) if beta is None else beta
    options: dict[str, Any] = {
        **_gate_options(use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        "scale": scale,
        "initial_state": initial_state,
        "output_final_state": bool(output_final_state),
        "use_qk_l2norm_in_kernel": bool(use_qk_l2norm_in_kernel),
        "state_v_first": state_v_first,
        "cu_seqlens": cu_seqlens,
    }
    if channels.are_gated(gk, gv, beta):
        o, final_state = channels.recurrence(Problem(*_one_dtype(q, k, v), g, beta, **options), gk, gv)
    else:
        o, final_state = api.recurrent_gated_delta_rule(*_one_dtype(q, k, v), g, beta, **options)
    return o.to(v.dtype), final_state
