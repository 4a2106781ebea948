"""The stages in float64, a chunk at a time. They take the arguments of the public functions, without `backend`."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

__all__ = ["chunk_cumsum", "chunk_fwd_h", "chunk_fwd_o", "chunk_kkt", "chunk_w_u", "solve_tril"]


def _chunks(x: Tensor, cu_seqlens: Tensor | None, size: int = 64) -> Iterator[tuple[int, int, slice]]:
    """Each chunk's sequence within a row of the batch, its entry of h, and its tokens."""
    for n, (start, end) in enumerate(pairwise([0, x.shape[1]] if cu_seqlens is None else cu_seqlens.tolist())):
        for first in range(start, end, size):
            yield n, first // size + n, slice(first, min(first + size, end))


def _by_head(x: Tensor, heads: int) -> Tensor:
    """[B, T, H, D], or a gate with D = 1, as [B, heads, T, D] in float64."""
    x = x.double() if x.dim() == 4 else x.double()[..., None]
    return x.transpose(1, 2).repeat_interleave(heads // x.shape[2], dim=1)


def _decays(G: Tensor) -> Tensor:
    return (G - G.mT).tril().exp().tril()


def chunk_cumsum(g: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
    G = torch.zeros_like(g, dtype=torch.float64)
    for _, _, t in _chunks(g, cu_seqlens):
        G[:, t] = g[:, t].double().clamp(min=-111).cumsum(1)
    return G


def chunk_kkt(k: Tensor, beta: Tensor, G: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
    A = G.new_zeros(*G.shape, 64, dtype=torch.float64)
    for _, _, t in _chunks(k, cu_seqlens):
        k_t, beta_t, G_t = (_by_head(x[:, t], G.shape[2]) for x in (k, beta, G))
        A[:, t, :, : t.stop - t.start] = (beta_t * (k_t @ k_t.mT) * _decays(G_t)).tril(-1).transpose(1, 2)
    return A


def solve_tril(A: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    inverse = torch.zeros_like(A, dtype=torch.float64)
    for _, _, t in _chunks(A, cu_seqlens, A.shape[3]):
        size = t.stop - t.start
        lower, identity = _by_head(A[:, t, :, :size], A.shape[2]).tril(-1), torch.eye(size).to(inverse)
        inverse[:, t, :, :size] = torch.linalg.solve_triangular(identity + lower, identity, upper=False).transpose(1, 2)
    return inverse


def chunk_w_u(
    k: Tensor, v: Tensor, beta: Tensor, A_inv: Tensor, G: Tensor, *, cu_seqlens: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    w, u = (G.new_zeros(*G.shape, x.shape[3], dtype=torch.float64) for x in (k, v))
    for _, _, t in _chunks(k, cu_seqlens):
        k_t, v_t, beta_t, inverse, G_t = (_by_head(x[:, t], G.shape[2]) for x in (k, v, beta, A_inv, G))
        inverse = inverse[..., : t.stop - t.start].tril()
        w[:, t], u[:, t] = ((inverse @ (beta_t * x)).transpose(1, 2) for x in (G_t.exp() * k_t, v_t))
    return w, u


def chunk_fwd_h(
    k: Tensor,
    w: Tensor,
    u: Tensor,
    G: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, ...]:
    (batch, tokens, heads, values), keys = u.shape, k.shape[3]
    in_a_row = 1 if cu_seqlens is None else len(cu_seqlens) - 1
    v_new = torch.zeros_like(u, dtype=torch.float64)
    h = v_new.new_zeros(batch, -(-tokens // 64) if cu_seqlens is None else tokens // 64 + in_a_row, heads, keys, values)
    initial = v_new.new_zeros(batch * in_a_row, heads, keys, values) if initial_state is None else initial_state
    states = [initial.double()] if cu_seqlens is None else [*initial.double().split(1)]
    for n, entry, t in _chunks(k, cu_seqlens):
        k_t, w_t, u_t, G_t = (_by_head(x[:, t], heads) for x in (k, w, u, G))
        v_t, last = u_t - w_t @ states[n], G_t[:, :, -1:]
        h[:, entry], v_new[:, t] = states[n], v_t.transpose(1, 2)
        states[n] = last.exp() * states[n] + k_t.mT @ ((last - G_t).exp() * v_t)
    return (h, v_new, torch.cat(states)) if output_final_state else (h, v_new)


def chunk_fwd_o(
    q: Tensor,
    k: Tensor,
    v_new: Tensor,
    h: Tensor,
    G: Tensor,
    scale: float | None = None,
    *,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    o = torch.zeros_like(v_new, dtype=torch.float64)
    for _, entry, t in _chunks(k, cu_seqlens):
        q_t, k_t, v_t, G_t = (_by_head(x[:, t], G.shape[2]) for x in (q, k, v_new, G))
        o[:, t] = (G_t.exp() * (q_t @ h[:, entry].double()) + ((q_t @ k_t.mT) * _decays(G_t)) @ v_t).transpose(1, 2)
    return o * (k.shape[3] ** -0.5 if scale is None else scale)
