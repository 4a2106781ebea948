"""Validate a call of the gated delta rule and describe it as a `Problem`."""

from numbers import Real

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.checks import FLOATS, INDICES, check_flags, check_rank, check_shape, check_tensor


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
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
) -> Problem:
    """Raise TypeError or ValueError for anything wrong that shows without reading a tensor's values."""
    check_flags(
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
    )
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval=True doubles sigmoid(beta), so it needs use_beta_sigmoid_in_kernel=True")
    if scale is not None and not isinstance(scale, (float, torch.SymFloat, Real)):
        raise TypeError(f"scale must be a number or None, got {type(scale).__name__}")

    device = check_tensor("q", q, FLOATS).device
    for name, x in (("k", k), ("v", v), ("g", g), ("beta", beta)):
        check_tensor(name, x, FLOATS, device)
    batch, heads, keys = _check_shapes(q, k, v, g, beta)
    _check_gate_parameters(use_gate_in_kernel, A_log, dt_bias, heads, device)
    if initial_state is not None:
        check_tensor("initial_state", initial_state, FLOATS, device)
    if cu_seqlens is not None:
        _check_offsets(cu_seqlens, batch, device)
    if not q.dtype == k.dtype == v.dtype:
        q, k, v = _autocast(q, k, v)

    tensors = (q, k, v, g, beta, A_log, dt_bias, initial_state)
    problem = Problem(
        *tensors,
        cu_seqlens=cu_seqlens,
        scale=keys**-0.5 if scale is None else float(scale),
        l2norm=use_qk_l2norm_in_kernel,
        beta_range=(2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else 0,
        state_v_first=state_v_first,
        output_final_state=output_final_state,
        needs_gradients=_needs_gradients(tensors),
    )
    if initial_state is not None:
        axes = "[N, HV, V, K]" if state_v_first else "[N, HV, K, V]"
        check_shape("initial_state", initial_state, axes, problem.state_shape)
    return problem


def _needs_gradients(tensors: tuple[Tensor | None, ...]) -> bool:
    """Forward-mode tangents count too: a kernel would drop them without a word."""
    if torch.autograd.forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[int, int, int]:
    """Return B, HV and K."""
    check_rank("q", q, "[B, T, H, K]", 4)
    check_rank("v", v, "[B, T, HV, V]", 4)
    batch, tokens, key_heads, keys = q.shape
    _, _, heads, values = v.shape
    check_shape("k", k, "[B, T, H, K]", (batch, tokens, key_heads, keys))
    check_shape("v", v, "[B, T, HV, V]", (batch, tokens, heads, values))
    if key_heads == 0 or keys == 0 or heads == 0 or values == 0:
        raise ValueError(f"H, K, HV and V must be positive, got q of shape {list(q.shape)} and v of {list(v.shape)}")
    if heads % key_heads:
        raise ValueError(f"v must have a multiple of the {key_heads} heads of q and k, got {heads} heads")
    check_shape("g", g, "[B, T, HV]", (batch, tokens, heads))
    check_shape("beta", beta, "[B, T, HV]", (batch, tokens, heads))
    return batch, heads, keys


def _check_gate_parameters(
    raw: bool, A_log: Tensor | None, dt_bias: Tensor | None, heads: int, device: torch.device
) -> None:
    if raw and A_log is None:
        raise ValueError("use_gate_in_kernel=True needs A_log of shape [HV], got None")
    for name, x in (("A_log", A_log), ("dt_bias", dt_bias)):
        if x is not None:
            if not raw:
                raise ValueError(f"{name} is used only with use_gate_in_kernel=True, got use_gate_in_kernel=False")
            check_shape(name, check_tensor(name, x, FLOATS, device), "[HV]", (heads,))


def _check_offsets(cu_seqlens: Tensor, batch: int, device: torch.device) -> None:
    check_tensor("cu_seqlens", cu_seqlens, INDICES, device)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [N + 1], got {list(cu_seqlens.shape)}")
    if batch != 1:
        raise ValueError(f"cu_seqlens describes sequences packed into B = 1, got B = {batch}")


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Autocast leaves normalised q and k in float32 beside a 16-bit v. Anywhere else a mixture is a mistake."""
    dtypes = (q.dtype, k.dtype, v.dtype)
    if not torch.is_autocast_enabled(q.device.type) or torch.float64 in dtypes:
        raise TypeError(f"q, k and v must have the same dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    dtype = torch.get_autocast_dtype(q.device.type)
    return q.to(dtype), k.to(dtype), v.to(dtype)
