"""A table of a call's sequences, made from checked offsets and slots. Kernels read it, and never the caller's own."""

from array import array
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

from torch import Tensor

from deltaflux.runtime.cpu.vectors import jit
from deltaflux.runtime.cpu.views import integer_at
from deltaflux.runtime.sequences import check_offsets, check_slots


class Sequences(NamedTuple):
    table: Any  # The batch index, first token, end and state slot of each. The longest come first, to balance threads.
    size: int
    tokens: int
    longest: int
    spare: tuple[slice, ...]  # The tokens of no sequence.

    @property
    def address(self) -> int:
        return int(self.table.buffer_info()[0])

    def zero_spare_rows(self, tensors: Sequence[Tensor]) -> None:
        for tokens in self.spare:
            for x in tensors:
                x[:, tokens] = 0


def list_sequences(
    batch: int,
    tokens: int,
    cu_seqlens: Tensor | None,
    indices: Tensor | None = None,
    pool: int = 0,
    single: bool = False,
) -> Sequences:
    """For one sequence or more. Bad offsets or slots raise."""
    # Lists find a fault far sooner than the checks that then name it.
    slots: Sequence[int] = range(batch if cu_seqlens is None else cu_seqlens.shape[0] - 1)
    if indices is not None:
        slots = indices.tolist()
        used = [slot for slot in slots if slot >= 0]
        if max(slots) >= pool or len(set(used)) < len(used):
            check_slots(indices, pool)
    if cu_seqlens is None:
        rows = [(n, 0, tokens, slot) for n, slot in enumerate(slots)]
        return Sequences(array("q", chain(*rows)), batch, batch * tokens, tokens, ())
    offsets = cu_seqlens.tolist()
    rows = [(0, start, end, slot) for (start, end), slot in zip(pairwise(offsets), slots, strict=True)]
    rows.sort(key=lambda row: row[1] - row[2])
    first, last, longest = offsets[0], offsets[-1], rows[0][2] - rows[0][1]
    if first < 0 or last > tokens or rows[-1][2] < rows[-1][1] or (single and longest > 1):
        check_offsets(cu_seqlens, tokens, single)
    spare = tuple(slice(start, end) for start, end in ((0, first), (last, tokens)) if start < end)
    return Sequences(array("q", chain(*rows)), len(rows), last - first, longest, spare)


@jit
def sequence(table: int, n: int) -> tuple[int, int, int, int]:
    """A row of the table at this address."""
    row = table + 32 * n
    return integer_at(row, 0), integer_at(row, 1), integer_at(row, 2), integer_at(row, 3)
