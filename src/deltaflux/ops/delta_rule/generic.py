"""The `torch` back end: the chunked form in differentiable PyTorch operations, for any device and dtype.

Inside, tensors are [B, chunks, H, HV / H, rows, columns], so that grouped heads broadcast. docs/kernels.md has the
equations; here tokens run along rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.ops.gates.generic import decay_gate
from deltaflux.runtime.sequences import cut

_CHUNK = 64
_FLOAT32_CHUNK = 16
"""With similar keys and beta near 2 the error grows with the chunk: 5e-6 at 16 tokens, and 3e-5 at 32 or 64."""
_GROUP = 16
"""Chunks are prepared this many at a time, which bounds the float32 temporaries."""


class _Tiles(NamedTuple):
    """What a chunk needs besides the state S."""

    v: Tensor
    recall: Tensor  # U = solve (v - recall S)
    solve: Tensor
    read: Tensor  # o = read S + scores U
    scores: Tensor
    write: Tensor  # S <- (keep + change) S + write U
    keep: Tensor
    change: Tensor


def chunk_forward(problem: Problem) -> tuple[Tensor, Tensor | None]:
    o, final = scan_states(as_packed(problem)[0] if problem.batch_invariant else problem, None)
    return o.view(problem.v.shape), final.contiguous() if problem.output_final_state else None


def as_packed(problem: Problem) -> tuple[Problem, Tensor]:
    """The same call with B = 1, and its offsets."""
    if problem.cu_seqlens is not None:
        return problem, problem.cu_seqlens.long().contiguous()
    offsets = torch.arange(problem.sequences + 1, device=problem.v.device) * problem.v.shape[1]
    q, k, v, g, beta = (x.flatten(0, 1)[None] for x in problem[:5])
    return problem._replace(q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=offsets), offsets


def scan_states(problem: Problem, stops: Tensor | None) -> tuple[Tensor, Tensor]:
    """The output, and each sequence's final state.

    After those come the states that follow the `stops`: packed tokens that end a chunk of 64, or -1 for any state.
    """
    _, tokens, heads, _ = problem.v.shape
    key_heads = problem.k.shape[2]
    if problem.initial_state is None:
        initial = problem.v.new_zeros((), dtype=problem.state_dtype).expand(problem.state_shape)
    else:
        initial = problem.initial_state.to(problem.state_dtype)
    if stops is not None:
        initial = torch.cat([initial, initial.new_zeros(len(stops), *initial.shape[1:])])
    initial = (initial.mT if problem.state_v_first else initial).unflatten(1, (key_heads, heads // key_heads))

    if tokens == 0 or problem.sequences == 0:
        # Empty sums keep every input in the graph, with zero gradients.
        zero = sum(x[:0].sum().to(problem.v.dtype) for x in problem.differentiable if x is not None)
        o, final = problem.v.new_zeros(problem.v.shape) + zero, initial.clone()
    else:
        with torch.autocast(problem.v.device.type, enabled=False):
            o, final = _scan(problem, initial, stops)
    return o, final.flatten(1, 2).mT if problem.state_v_first else final.flatten(1, 2)


def _sizes(problem: Problem) -> tuple[int, int]:
    """The tokens of a chunk, and the chunks of a group.

    PyTorch's rounding depends on the shapes of its operands, so invariant bits need the same shapes in every call.
    """
    tokens, longest = problem.v.shape[1], _FLOAT32_CHUNK if problem.v.dtype == torch.float32 else _CHUNK
    if problem.batch_invariant:
        return longest, 1
    if problem.cu_seqlens is None:
        return min(longest, tokens), _GROUP
    # Each packed sequence fills a whole number of chunks, so many short ones get short chunks. All divide 64.
    return min(longest, 1 << max(8, 2 * tokens // problem.sequences).bit_length() - 1), _GROUP


def _scan(problem: Problem, initial: Tensor, stops: Tensor | None) -> tuple[Tensor, Tensor]:
    """Carry one state through all chunks in turn. When packed, it is exchanged where a sequence starts and ends."""
    (size, count), spare, packed = _sizes(problem), len(initial), problem.cu_seqlens is not None
    chunks = cut(problem.cu_seqlens, problem.v.shape[1], size, problem.v.device)
    inputs = [chunks.gather(x).split(count, dim=1) for x in (problem.q, problem.k, problem.v, problem.g, problem.beta)]
    initial = initial.contiguous() if problem.batch_invariant else initial

    # Each chunk's state goes to some rows of `final`, whose spare last row takes those that are not wanted.
    state, final = (initial[:1], torch.cat([initial, initial[:1]])) if packed else (initial, initial)
    targets = [torch.where(chunks.last, chunks.sequence, spare)]
    if stops is not None:
        ending = torch.where(stops >= 0, chunks.place[stops.clamp(0, len(chunks.place) - 1)] // size, len(chunks.last))
        rows = torch.arange(problem.sequences, spare, device=stops.device)
        targets.append(rows.new_full((len(chunks.last) + 1,), spare).index_copy_(0, ending, rows)[:-1])
    outputs = []
    for number, (q, k, v, g, beta) in enumerate(zip(*inputs, strict=True)):
        group = slice(number * count, (number + 1) * count)
        tiles = _prepare(problem, q, k, v, g, beta, chunks.present[group])
        starts = initial.index_select(0, chunks.sequence[group]).split(1) if packed else ()
        first, ends = chunks.first[group], []
        for c, chunk in enumerate(zip(*(x.unbind(1) for x in tiles), strict=True)):
            o, state = _step(torch.where(first[c], starts[c], state) if packed else state, _Tiles(*chunk))
            outputs.append(o.flatten(1, 2).transpose(1, 2).to(v.dtype))
            ends += [state] if packed else []
        for rows in targets if packed else ():
            final.index_copy_(0, rows[group], torch.cat(ends))
    del inputs
    return chunks.scatter(torch.stack(outputs, dim=1)), final[:spare] if packed else state


def _step(state: Tensor, tiles: _Tiles) -> tuple[Tensor, Tensor]:
    u = tiles.solve @ (tiles.v - tiles.recall @ state)
    update = torch.addcmul(tiles.write @ u, tiles.change, state)
    return tiles.read @ state + tiles.scores @ u, torch.addcmul(update, tiles.keep, state)


def _prepare(problem: Problem, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, present: Tensor) -> _Tiles:
    """The tiles of several chunks, from inputs of shape [B, chunks, size, heads, ...]."""
    q, k, v, g, beta = activate(problem, q, k, v, g, beta)
    g, beta = (torch.where(present[..., None], x, 0)[..., None] for x in (g, beta))
    q, k, v, g, beta = (x.transpose(2, 3).unflatten(2, (q.shape[3], -1)) for x in (q, k, v, g, beta))

    # Each span of tokens is summed on its own: a difference of running sums fails after strong decay.
    size = g.shape[-2]
    decay = g.expand(*g.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    gate = g.cumsum(-2)
    total, since_start, until_end = gate[..., -1:, :], gate.exp(), decay[..., -1:, :].mT
    identity = torch.eye(size, dtype=g.dtype, device=g.device)
    lower = (k @ k.mT) * decay * beta
    solve = torch.linalg.solve_triangular(lower, identity * beta, upper=False, unitriangular=True)
    keep, change = decay_parts(total)
    return _Tiles(v, k * since_start, solve, q * since_start, (q @ k.mT) * decay, (k * until_end).mT, keep, change)


def decay_parts(g: Tensor) -> tuple[Tensor, Tensor]:
    """exp(g) as keep + change. Near 1, keep is exactly 1, so that the same rounding does not build up step by step."""
    near = g > -1 / 16
    return torch.where(near, 1, g.exp()), torch.where(near, g.expm1(), 0)


def activate(problem: Problem, *inputs: Tensor) -> tuple[Tensor, ...]:
    """q, k, v, g and beta, with heads last or last but one, as the plain rule with a scale of 1 takes them."""
    q, k, v, g, beta = (x.to(problem.state_dtype) for x in inputs)
    if problem.use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if problem.A_log is not None:
        g = decay_gate(g, problem.A_log, problem.dt_bias)
    return q * problem.query_scale, k, v, g, problem.beta_range * beta.sigmoid() if problem.beta_range else beta
