"""One rank's place among the tokens and the sequences, and the collectives that move states."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_gather(x: Tensor, group: Any) -> Tensor:
    """Every rank's x, stacked."""
    stacked = x.new_empty(dist.get_world_size(group), *x.shape)
    collective = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # Renamed after torch 2.11.
    collective(stacked.view(-1), x.contiguous().view(-1), group)
    return stacked


class Shard:
    """Tokens are counted through all ranks. A dense batch is one sequence, which has a state for each row.

    A rank holds the sequences that it has a token of, and the empty ones at its tokens; the last rank also holds the
    empty ones at the very end. Only its first sequence can come from earlier ranks, and only its last go on.
    """

    def __init__(
        self, group: Any, rank: int, bounds: Sequence[int], offsets: Sequence[int] | None, device: torch.device
    ) -> None:
        """`bounds` are the offsets of the ranks, and `offsets` those of packed sequences."""
        self.group, self.rank, self.bounds, self.device, self.packed = group, rank, bounds, device, offsets is not None
        self.start, self.end = start, end = bounds[rank : rank + 2]
        self.offsets = offsets = (0, bounds[-1]) if offsets is None else offsets
        ranks, count = [r for r in range(len(bounds) - 1) if bounds[r] < bounds[r + 1]], len(offsets) - 1

        divided = {r: n for r in ranks if (n := self._sequence_across(bounds[r])) is not None}
        self.crossed = bool(divided)  # Whether any sequence is on two ranks,
        self.spanned = len({*divided.values()}) < len(divided)  # and whether any is on three.
        first = divided.get(rank, min(bisect_left(offsets, start), count))
        stop = count if rank == len(bounds) - 2 else bisect_left(offsets, end, hi=count)
        self.sequences = range(first, stop)
        # The ranks with earlier tokens of the first sequence, and those with later tokens of the last.
        self.before = [r for r in ranks if r < rank and bounds[r + 1] > offsets[first]] if rank in divided else []
        self.after = [r for r, n in divided.items() if r > rank and n == stop - 1] if start < end else []
        self.inside = bool(self.before and self.after) and len(self.sequences) == 1

    def _sequence_across(self, token: int) -> int | None:
        """The one that has both this token and the one before."""
        n = bisect_left(self.offsets, token)
        return n - 1 if 0 < n < len(self.offsets) and self.offsets[n] > token else None

    def _local(self, token: int) -> int:
        return min(max(token, self.start), self.end) - self.start

    def tokens_of(self, sequence: int) -> slice:
        """Among this rank's."""
        return slice(self._local(self.offsets[sequence]), self._local(self.offsets[sequence + 1]))

    @cached_property
    def cu_seqlens(self) -> Tensor | None:
        """Of the sequences held, among this rank's tokens."""
        if not self.packed:
            return None
        local = [self._local(x) for x in self.offsets[self.sequences.start : self.sequences.stop + 1]]
        return torch.tensor(local, dtype=torch.int32, device="cpu").to(self.device, non_blocking=True)

    def gather(self, x: Tensor) -> Tensor:
        return all_gather(x, self.group)

    def sum_(self, x: Tensor) -> Tensor:
        """Over the ranks, in place."""
        dist.all_reduce(x, group=self.group)
        return x
