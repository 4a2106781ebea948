"""Token-by-token definitions in float64. They are slow, differentiable, and what every back end is tested against."""

from itertools import pairwise

import torch
from torch import Tensor

__all__ = ["gated_delta_gates", "gated_delta_rule", "l2norm"]


def l2norm(x: Tensor) -> Tensor:
    """x / sqrt(sum(x^2) + 1e-6) along the last dimension."""
    x = x.double()
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def gated_delta_gates(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """g = -exp(A_log) softplus(a + dt_bias) and beta = sigmoid(b)."""
    x = a.double() if dt_bias is None else a.double() + dt_bias.double()
    return -A_log.double().exp() * torch.nn.functional.softplus(x, threshold=40), b.double().sigmoid()


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The function that `deltaflux.chunk_gated_delta_rule` computes, with the same arguments and float64 results."""
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = l2norm(q), l2norm(k)
    if use_gate_in_kernel:
        if A_log is None:
            raise ValueError("use_gate_in_kernel=True needs A_log, got None")
        g, _ = gated_delta_gates(g, beta, A_log, dt_bias)
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1)
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))

    if initial_state is None:
        sequences = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
        state = v.new_zeros(sequences, v.shape[2], k.shape[3], v.shape[3])
    else:
        state = (initial_state.mT if state_v_first else initial_state).double()

    if cu_seqlens is None:
        o, final = _recurrence(q, k, v, g, beta, state)
    else:
        o, final = torch.zeros_like(v), torch.empty_like(state)
        for n, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            q_n, k_n, v_n, g_n, beta_n = (x[:, start:end] for x in (q, k, v, g, beta))
            o[:, start:end], final[n : n + 1] = _recurrence(q_n, k_n, v_n, g_n, beta_n, state[n : n + 1])
    return o, (final.mT if state_v_first else final).contiguous() if output_final_state else None


def _recurrence(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """S <- exp(g) S;  S <- S + k (beta (v - S^T k))^T;  o = S^T q, for each token of [B, T, HV, ...] inputs."""
    outputs = []
    rows = (q[..., None, :], k[..., None, :], v[..., None, :], g.exp()[..., None, None], beta[..., None, None])
    state = state.clone()
    for q_t, k_t, v_t, decay_t, beta_t in zip(*(x.unbind(1) for x in rows), strict=True):
        state = decay_t * state
        state = torch.addcmul(state, k_t.mT, beta_t * (v_t - k_t @ state))
        outputs.append((q_t @ state).squeeze(-2))
    return torch.stack(outputs, dim=1) if outputs else v.clone(), state
