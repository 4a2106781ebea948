"""One rank's place among the tokens and the sequences, and the collectives that move states."""

from bisect import bisect_left
from collections.abc import Sequence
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

    A rank holds the sequences that start at its tokens or pass through it, even if either is empty; the last rank also
    holds the empty ones at the very end. Only its first sequence can come from earlier ranks, and only its last go on.
    """

    def __init__(
        self, group: Any, rank: int, bounds: Sequence[int], offsets: Sequence[int] | None, device: torch.device
    ) -> None:
        """`bounds` are the offsets of the ranks, and `offsets` those of packed sequences."""
        self.group, self.rank, self.bounds, self.device, self.packed = group, rank, bounds, device, offsets is not None
        self.start, self.end = start, end = bounds[rank : rank + 2]
        self.offsets = offsets = (0, bounds[-1]) if offsets is None else offsets
        self._uploaded: dict[tuple[int, ...], Tensor] = {}

        across, count = [self._sequence_across(token) for token in bounds], len(offsets) - 1
        entering, leaving = across[rank : rank + 2]
        self.crossed = any(n is not None for n in across)  # Whether any sequence is on several ranks.
        first = min(bisect_left(offsets, start), count) if entering is None else entering
        self.sequences = range(first, count if rank == len(bounds) - 2 else bisect_left(offsets, end, hi=count))
        self.local_offsets = [min(max(x, start), end) - start for x in offsets[first : self.sequences.stop + 1]]
        # The other ranks that hold the first sequence, and those that hold the last.
        self.before = range(rank - (0 if entering is None else across[: rank + 1].count(entering)), rank)
        self.after = range(rank + 1, rank + 1 + (0 if leaving is None else across[rank + 1 :].count(leaving)))

    def _sequence_across(self, token: int) -> int | None:
        """The one that has both this token and the one before."""
        n = bisect_left(self.offsets, token)
        return n - 1 if 0 < n < len(self.offsets) and self.offsets[n] > token else None

    def upload(self, indices: tuple[int, ...]) -> Tensor:
        """Once for all operations and passes, and without waiting for the device."""
        if indices not in self._uploaded:
            self._uploaded[indices] = torch.tensor(indices, device="cpu").int().to(self.device, non_blocking=True)
        return self._uploaded[indices]

    @property
    def cu_seqlens(self) -> Tensor | None:
        """Of the sequences held, among this rank's tokens."""
        return self.upload(tuple(self.local_offsets)) if self.packed else None

    def gather(self, x: Tensor) -> Tensor:
        return all_gather(x, self.group)

    def sum_(self, x: Tensor) -> Tensor:
        """Over the ranks, in place."""
        dist.all_reduce(x, group=self.group)
        return x
