"""A table of a call's sequences, made from checked offsets and slots. Kernels read it, and never the caller's own."""

from array import array
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

from torch import Tensor

from deltaflux.runtime.cpu.vectors import jit
from deltaflux.runtime.cpu.views import integer_at
from deltaflux.runtime.pools import Slots
from deltaflux.runtime.sequences import check_offsets, check_slots


class Sequences(NamedTuple):
    table: Any  # What `sequence` and `route` read of each. The longest come first, to balance threads.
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


def _list_routes(slots: Slots, pool: int) -> list[tuple[int, int, int]]:
    """Lists find a fault far sooner than the checks that then name it."""
    read, write, fresh, padding = slots
    sources = [slot if slot > padding else -1 for slot in read.tolist()]
    targets = sources if write is None else [slot if slot > padding else -1 for slot in write.tolist()]
    written, routes = set(targets) - {-1}, [*zip(sources, targets, range(len(sources)), strict=True)]
    shared = write is not None and any(source != target and source in written for source, target, _ in routes)
    if shared or len(written) + targets.count(-1) < len(targets) or max(*sources, *written, -1) >= pool:
        check_slots(slots, pool)
    routes = [(-1, -1, -1) if route[0] == route[1] == -1 else route for route in routes]
    return (
        routes if fresh is None else [(-1, *x[1:]) if new else x for x, new in zip(routes, fresh.tolist(), strict=True)]
    )


def list_sequences(
    batch: int,
    tokens: int,
    cu_seqlens: Tensor | None,
    indices: Tensor | Slots | None = None,
    pool: int = 0,
    single: bool = False,
) -> Sequences:
    """For one sequence or more. Bad offsets or slots raise."""
    if indices is None:
        routes = [(n, n, n) for n in range(batch if cu_seqlens is None else cu_seqlens.shape[0] - 1)]
    else:
        routes = _list_routes(indices if isinstance(indices, Slots) else Slots(indices), pool)
    if cu_seqlens is None:
        rows = [(n, 0, tokens, *route) for n, route in enumerate(routes)]
        return Sequences(array("q", chain(*rows)), batch, batch * tokens, tokens, ())
    offsets = cu_seqlens.tolist()
    rows = [(0, start, end, *route) for (start, end), route in zip(pairwise(offsets), routes, strict=True)]
    rows.sort(key=lambda row: row[1] - row[2])
    first, last, longest = offsets[0], offsets[-1], rows[0][2] - rows[0][1]
    if first < 0 or last > tokens or rows[-1][2] < rows[-1][1] or (single and longest > 1):
        check_offsets(cu_seqlens, tokens, single)
    spare = tuple(slice(start, end) for start, end in ((0, first), (last, tokens)) if start < end)
    return Sequences(array("q", chain(*rows)), len(rows), last - first, longest, spare)


@jit
def sequence(table: int, n: int) -> tuple[int, int, int, int]:
    """From row n of the table at this address: the batch index, first token, end, and slot to read or -1."""
    row = table + 48 * n
    return integer_at(row, 0), integer_at(row, 1), integer_at(row, 2), integer_at(row, 3)


@jit
def route(table: int, n: int) -> tuple[int, int]:
    """The rest of that row: the slot to write or -1, and the sequence's number in the call, or -1 for padding."""
    return integer_at(table + 48 * n, 4), integer_at(table + 48 * n, 5)
