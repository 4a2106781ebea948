"""A rank's tokens as packed sequences, in which the stretches that it shares with other ranks are cut into pieces.

Summaries of pieces fill a GPU where that of one stretch would not. They also give the state at each cut, so the scan
that follows has as many sequences to run side by side, and need not summarise anything again.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.distributed.shard import Shard
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu, describe_gpu

SHARDED = ("q", "k", "v", "g", "beta")

_CHUNK = 64
_MOST_PIECES = 32
_PIECE_COST = 8.0  # Microseconds on an H100, to compose the maps of up to eight heads twice.


def quickest_count(shape: tuple[int, ...], gpu: Gpu) -> int:
    """Of pieces, for v of this shape. A summary or a narrow scan has two programs for a head, and a wide scan one."""
    from deltaflux.ops.delta_rule.hopper.config import NARROW, WIDE, WIDE_SUMMARY

    batch, tokens, heads, values = shape
    share = batch * heads * -(-values // 128) / gpu.processors

    def time(count: int) -> float:
        double, single = math.ceil(2 * count * share), math.ceil(count * share)  # Waves.
        cost = double * WIDE_SUMMARY.cost + min(double * NARROW.cost, single * WIDE.cost)
        return tokens / _CHUNK / count * cost + count * _PIECE_COST * max(16 * share, 1)

    return min(range(1, max(min(tokens // _CHUNK, _MOST_PIECES), 1) + 1), key=time)


def count_pieces(problem: Problem, tokens: int) -> int:
    if not problem.v.is_cuda or backends.choose(problem) == "torch":
        return 1
    return quickest_count((len(problem.v), tokens, *problem.v.shape[2:]), describe_gpu(problem.v.device))


class Stretch(NamedTuple):
    """A rank's part of a sequence, in each row of the batch."""

    tokens: slice
    pieces: slice  # Among the sequences of a row.
    cu_seqlens: Tensor  # Of its pieces alone.


def as_one_row(x: Tensor) -> Tensor:
    return x if len(x) == 1 else x.flatten(0, 1)[None]


class Pieces:
    """`stretches` are those of the first sequence and of the last, as far as needed. They may be one and the same."""

    def __init__(self, shard: Shard, problem: Problem, training: bool) -> None:
        self.batch, self._shard, offsets = len(problem.v), shard, shard.local_offsets
        held = len(offsets) - 1
        shared = {n for n, needed in ((0, shard.before and training), (held - 1, shard.after)) if needed}
        self.stretches: list[Stretch] = []
        bounds, firsts = offsets[:1], []
        for n in range(held):
            start, end = offsets[n : n + 2]
            firsts.append(len(bounds) - 1)
            if n in shared:
                count, chunks = count_pieces(problem, end - start), -(-(end - start) // _CHUNK)
                own = [chunks * piece // count * _CHUNK for piece in range(count)] + [end - start]
                bounds += [start + x for x in own[1:-1]]
                self.stretches.append(Stretch(slice(start, end), slice(firsts[n], len(bounds)), self._upload(own)))
            bounds.append(end)
        self.count, self.cu_seqlens = len(bounds) - 1, self._upload(bounds)
        self._firsts, self._lasts = tuple(firsts), tuple(n - 1 for n in (*firsts, self.count)[1:])

    def _upload(self, bounds: list[int]) -> Tensor:
        rows = [row * bounds[-1] + x for row in range(self.batch) for x in bounds[1:]]
        return self._shard.upload((bounds[0], *rows))

    def whole(self, problem: Problem, states: Tensor) -> Problem:
        inputs: dict[str, Any] = {name: as_one_row(getattr(problem, name)) for name in SHARDED}
        return problem._replace(**inputs, initial_state=states.flatten(0, 1), cu_seqlens=self.cu_seqlens)

    def part(self, problem: Problem, stretch: Stretch) -> Problem:
        inputs: dict[str, Any] = {name: as_one_row(getattr(problem, name)[:, stretch.tokens]) for name in SHARDED}
        return problem._replace(**inputs, initial_state=None, cu_seqlens=stretch.cu_seqlens)

    def spread(self, problem: Problem, states: Tensor | None, last: bool) -> Tensor:
        """[B, count, HV, V, K]: zeros, but for each sequence's state at its first piece or its last."""
        pieces = problem.v.new_zeros(self.batch, self.count, *problem.state_shape[1:], dtype=problem.state_dtype)
        if states is not None and self.count:
            index = self._shard.upload(self._lasts if last else self._firsts)
            pieces[:, index] = states.unflatten(0, (self.batch, -1)).to(pieces.dtype)
        return pieces

    def collect(self, states: Tensor, last: bool) -> Tensor:
        """From a state for each piece to that of each sequence's first piece or last."""
        index = self._shard.upload(self._lasts if last else self._firsts)
        return torch.unflatten(states, 0, (self.batch, self.count)).index_select(1, index).flatten(0, 1)
