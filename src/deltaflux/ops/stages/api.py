"""The public functions of the stages.

Chunks have 64 tokens, restart at each sequence and may end short. G [B, T, HV] is the inclusive running sum of g
within a chunk, in natural logarithms. Value head j reads key head j // (HV // H). Every stage has gradients, and takes:

    cu_seqlens: [N + 1] offsets of sequences packed into B = 1. Tokens in no sequence get zeros.
    backend: a back end to use, or to raise with its reason. None picks the fastest.
"""

import torch
from torch import Tensor

from deltaflux.ops.stages import backends
from deltaflux.runtime.operation import register

_cumsum, _solve, _kkt, _w_u, _states, _output = map(
    register, (backends.CUMSUM, backends.SOLVE, backends.KKT, backends.W_U, backends.STATES, backends.OUTPUT)
)


def chunk_cumsum(g: Tensor, *, cu_seqlens: Tensor | None = None, backend: str | None = None) -> Tensor:
    """G in float32, from the log decay g [B, T, HV]. A g below -111 counts as -111, so minus infinity is a reset."""
    return _cumsum((g, cu_seqlens), (backend,))[0]  # type: ignore[no-any-return]


def chunk_kkt(
    k: Tensor, beta: Tensor, G: Tensor, *, cu_seqlens: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """A [B, T, HV, 64] in float32: in each chunk, A[i, j] = beta_i (k_i . k_j) exp(G_i - G_j) for i > j, or else 0.

    Args:
        k: [B, T, H, K].
        beta, G: [B, T, HV]. G is the running sum of the log decay within each chunk of 64 tokens.
    """
    return _kkt((k, beta, G, cu_seqlens), (backend,))[0]  # type: ignore[no-any-return]


def solve_tril(
    A: Tensor,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    *,
    backend: str | None = None,
) -> Tensor:
    """(I + A)^-1 for each chunk of C tokens, shaped like A and exactly zero above the diagonal.

    Args:
        A: [B, T, H, C], with C of 16, 32 or 64. Only what lies below each chunk's diagonal is read.
        output_dtype: None keeps the dtype of A.
    """
    return _solve((A, cu_seqlens), (output_dtype, backend))[0]  # type: ignore[no-any-return]


def chunk_w_u(
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    A_inv: Tensor,
    G: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """w = A_inv (beta exp(G) k), [B, T, HV, K] in k's dtype, and u = A_inv (beta v), like v.

    Args:
        k, v: [B, T, H, K] and [B, T, HV, V].
        beta, G: [B, T, HV].
        A_inv: [B, T, HV, 64], from `solve_tril`. What lies above each chunk's diagonal is not read.
    """
    return _w_u((k, v, beta, A_inv, G, cu_seqlens), (backend,))  # type: ignore[no-any-return]


def chunk_fwd_h(
    k: Tensor,
    w: Tensor,
    u: Tensor,
    G: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """Carry the state S through the chunks: v_new = u - w S, then S <- exp(G_last) S + k^T (exp(G_last - G) v_new).

    Args:
        k, w, u, G: [B, T, H, K], [B, T, HV, K], [B, T, HV, V] and [B, T, HV].
        initial_state: [N, HV, K, V], or None for zeros.

    Returns:
        h, v_new and, with `output_final_state`, the last state in float32. v_new is like u. h is [B, NT, HV, K, V]
        in k's dtype, and holds the state that enters each chunk; NT = ceil(T / 64). When packed, NT = T // 64 + N,
        chunk c of sequence n is at cu_seqlens[n] // 64 + n + c, and the other entries are zero.
    """
    results = _states((k, w, u, G, initial_state, cu_seqlens), (output_final_state, backend))
    return results if output_final_state else results[:2]  # type: ignore[no-any-return]


def chunk_fwd_o(
    q: Tensor,
    k: Tensor,
    v_new: Tensor,
    h: Tensor,
    G: Tensor,
    scale: float | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """o, like v_new: o_i = scale (exp(G_i) h^T q_i + the sum over j <= i of (q_i . k_j) exp(G_i - G_j) v_new_j).

    Args:
        q, k: [B, T, H, K].
        v_new, h: from `chunk_fwd_h`.
        G: [B, T, HV].
        scale: K^-0.5 by default.
    """
    return _output((q, k, v_new, h, G, cu_seqlens), (scale, backend))[0]  # type: ignore[no-any-return]
