"""The `torch` back end: each stage in differentiable PyTorch operations, for any device and dtype.

Inside, tensors are [B, chunks, H, HV / H, rows, columns], so that grouped heads broadcast.
"""

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.generic import decay_parts
from deltaflux.ops.stages.problems import (
    CHUNK,
    WU,
    Cumsum,
    Kkt,
    Output,
    Problem,
    Solve,
    States,
    count_chunks,
    count_sequences,
    wide_dtype,
)
from deltaflux.runtime.sequences import cut

_RESET = -111
"""exp of it is zero in float32, so raising g to it changes no decay and keeps running sums finite."""


class Tiling:
    """Moves the tensors of a problem that has tokens and sequences into chunks, and results back."""

    def __init__(self, problem: Problem, size: int = CHUNK) -> None:
        first = problem[0]
        self.chunks = cut(problem.cu_seqlens, first.shape[1], size, first.device)
        self.dtype, self.key_heads = wide_dtype(problem), first.shape[2]
        self.present = self.chunks.present[:, None, None, :, None]

    def tiles(self, x: Tensor) -> Tensor:
        """A gate [B, T, HV] becomes tiles of one column. Unused rows are zero."""
        x = self.chunks.gather(x if x.dim() == 4 else x[..., None]).to(self.dtype)
        return torch.unflatten(x.transpose(2, 3), 2, (self.key_heads, -1))

    def tokens(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.chunks.scatter(x.flatten(2, 3).transpose(2, 3).to(dtype)).contiguous()

    def decays(self, G: Tensor) -> Tensor:
        """exp(G_i - G_j) for used rows i >= j. Other differences may overflow, so they are cleared first."""
        return torch.where(self.present, G - G.mT, -torch.inf).tril().exp().tril()

    def entries(self, packed: bool) -> Tensor:
        """Each chunk's entry of h, numbered as `device.sequences.first_block` does."""
        return self.chunks.token[:, 0] // CHUNK + self.chunks.sequence * packed


def cumsum(problem: Cumsum) -> tuple[Tensor]:
    """Sums of multiples of 1/64 are exact, so G is rounded only once even after a token with strong decay."""
    tiling = Tiling(problem)
    g = tiling.tiles(problem.g).clamp(min=_RESET)
    coarse = (g.detach() * 64).round() / 64
    return (tiling.tokens((coarse.cumsum(-2) + (g - coarse).cumsum(-2))[..., 0], tiling.dtype),)


def solve(problem: Solve) -> tuple[Tensor]:
    size = problem.A.shape[3]
    tiling = Tiling(problem, size)
    identity = torch.eye(size, dtype=tiling.dtype, device=problem.A.device)
    lower = tiling.tiles(problem.A).tril(-1)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
    return (tiling.tokens(inverse.tril(), problem.output_dtype or problem.A.dtype),)


def kkt(problem: Kkt) -> tuple[Tensor]:
    tiling = Tiling(problem)
    k, beta, G = map(tiling.tiles, problem[:3])
    return (tiling.tokens(((k @ k.mT) * tiling.decays(G) * beta).tril(-1), tiling.dtype),)


def w_u(problem: WU) -> tuple[Tensor, Tensor]:
    tiling = Tiling(problem)
    k, v, beta, inverse, G = map(tiling.tiles, problem[:5])
    inverse = inverse.tril() * beta.mT
    return tiling.tokens((inverse * G.mT.exp()) @ k, problem.k.dtype), tiling.tokens(inverse @ v, problem.v.dtype)


def initial_states(problem: States) -> Tensor:
    """[N, HV, K, V] in the dtype of the arithmetic."""
    k, u = problem.k, problem.u
    if problem.initial_state is not None:
        return problem.initial_state.to(wide_dtype(problem))
    shape = (count_sequences(k, problem.cu_seqlens), u.shape[2], k.shape[3], u.shape[3])
    return k.new_zeros((), dtype=wide_dtype(problem)).expand(shape)


def states(problem: States) -> tuple[Tensor, Tensor, Tensor | None]:
    """Carry one state through all chunks in turn. When packed, it is exchanged where a sequence starts."""
    tiling, packed = Tiling(problem), problem.cu_seqlens is not None
    chunks, initial = tiling.chunks, initial_states(problem).unflatten(1, (tiling.key_heads, -1))
    k, w, u, G = map(tiling.tiles, problem[:4])
    last = (tiling.present.sum(-2, keepdim=True) - 1).clamp(min=0)
    total = G.take_along_dim(last[None], dim=-2)
    steps = (k, w, u, torch.where(tiling.present, total - G, 0).exp(), *decay_parts(total))

    starts = initial.index_select(0, chunks.sequence).split(1) if packed else ()
    state, entering, leaving, values = initial[:1] if packed else initial, [], [], []
    for c, (k, w, u, until_end, keep, change) in enumerate(zip(*(x.unbind(1) for x in steps), strict=True)):
        state = torch.where(chunks.first[c], starts[c], state) if packed else state
        entering.append(state.flatten(1, 2).to(problem.k.dtype))
        values.append(u - w @ state)
        state = torch.addcmul(torch.addcmul(k.mT @ (until_end * values[-1]), change, state), keep, state)
        leaving += [state] if packed and problem.output_final_state else []

    h, v_new = torch.stack(entering, dim=1), tiling.tokens(torch.stack(values, dim=1), problem.u.dtype)
    if packed:
        blank = h.new_zeros(()).expand(count_chunks(problem.k, problem.cu_seqlens), *h.shape[2:])
        h = _replace(blank, tiling.entries(packed), chunks.present[:, 0], h[0])[None]
    if not problem.output_final_state:
        return h, v_new, None
    final = _replace(initial, chunks.sequence, chunks.last, torch.cat(leaving)) if packed else state
    return h, v_new, final.flatten(1, 2).contiguous()


def _replace(x: Tensor, index: Tensor, used: Tensor, rows: Tensor) -> Tensor:
    """x with the used `rows` at `index`. A spare last row takes the others."""
    return torch.cat([x, x[:1]]).index_copy(0, torch.where(used, index, len(x)), rows)[:-1]


def output(problem: Output) -> tuple[Tensor]:
    tiling, h = Tiling(problem), problem.h
    q, k, v, G = map(tiling.tiles, (*problem[:3], problem.G))
    if problem.cu_seqlens is not None:
        used = tiling.chunks.present[:, 0, None, None, None]
        h = torch.where(used, h.index_select(1, tiling.entries(True).clamp(max=h.shape[1] - 1)), 0)
    h = h.to(tiling.dtype).unflatten(2, (tiling.key_heads, -1))
    o = (q @ h) * G.exp() + ((q @ k.mT) * tiling.decays(G)) @ v
    return (tiling.tokens(o * problem.query_scale, problem.v_new.dtype),)


def without_tokens(problem: Problem) -> tuple[Tensor | None, ...]:
    """The results when no sequence has a token. Empty sums keep every input in the graph, with zero gradients."""
    zero = sum(x[:0].sum() for x in problem if isinstance(x, Tensor) and x.is_floating_point())
    results = [x if x is None else x.zero_() + zero for x in problem.new_outputs()]
    if isinstance(problem, States) and results[2] is not None:
        results[2] = results[2] + initial_states(problem)
    return tuple(results)
