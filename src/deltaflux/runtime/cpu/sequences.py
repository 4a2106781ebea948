"""A table of a call's sequences, made from checked offsets and slots. Kernels read it, and never the caller's own."""

import functools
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


_Values = tuple[int, ...] | None


def _list_routes(slots: tuple[tuple[int, ...], _Values, _Values, int], pool: int) -> list[Any] | None:
    """Each sequence's source, target and number, or None for a fault."""
    (read, write, fresh, padding), routes = slots, []
    for n, named in enumerate(zip(read, write or read, strict=True)):
        source, target = (slot if slot > padding else -1 for slot in named)
        routes.append((-1 if fresh and fresh[n] else source, target, -1 if source == target == -1 else n))
    written = [target for _, target, _ in routes if target >= 0]
    others = {source for source, target, _ in routes if source != target}
    apart = len(set(written)) == len(written) and others.isdisjoint(written)
    return routes if apart and max(read + (write or ())) < pool else None


@functools.lru_cache(16)
def _list(batch: int, tokens: int, offsets: _Values, slots: Any, pool: int, single: bool) -> Sequences | None:
    """None for a fault. A model's layers all ask for the same table."""
    spans = [(n, 0, tokens) for n in range(batch)] if offsets is None else [(0, *ends) for ends in pairwise(offsets)]
    routes = [(n, n, n) for n in range(len(spans))] if slots is None else _list_routes(slots, pool)
    if routes is None:
        return None
    rows = sorted((span + route for span, route in zip(spans, routes, strict=True)), key=lambda row: row[1] - row[2])
    first, last = (0, tokens) if offsets is None else (offsets[0], offsets[-1])
    longest = rows[0][2] - rows[0][1]
    if first < 0 or last > tokens or rows[-1][2] < rows[-1][1] or (single and offsets and longest > 1):
        return None
    spare = tuple(slice(start, end) for start, end in ((0, first), (last, tokens)) if start < end)
    return Sequences(array("q", chain(*rows)), len(rows), batch * (last - first), longest, spare)


def list_sequences(
    batch: int,
    tokens: int,
    cu_seqlens: Tensor | None,
    indices: Tensor | Slots | None = None,
    pool: int = 0,
    single: bool = False,
) -> Sequences:
    """For one sequence or more. Bad offsets or slots raise."""
    offsets, slots = None if cu_seqlens is None else (*cu_seqlens.tolist(),), None
    if isinstance(indices, Slots):
        slots = (*[x if x is None else (*x.tolist(),) for x in indices[:3]], indices.padding)
    elif indices is not None:
        slots = ((*indices.tolist(),), None, None, -1)
    sequences = _list(batch, tokens, offsets, slots, pool, single)
    # Lists find a fault far sooner than the checks that then name it.
    if sequences is None and indices is not None:
        check_slots(indices, pool)
    if sequences is None and cu_seqlens is not None:
        check_offsets(cu_seqlens, tokens, single)
    assert sequences is not None
    return sequences


@jit
def sequence(table: int, n: int) -> tuple[int, int, int, int]:
    """From row n of the table at this address: the batch index, first token, end, and slot to read or -1."""
    row = table + 48 * n
    return integer_at(row, 0), integer_at(row, 1), integer_at(row, 2), integer_at(row, 3)


@jit
def route(table: int, n: int) -> tuple[int, int]:
    """The rest of that row: the slot to write or -1, and the sequence's number in the call, or -1 for padding."""
    return integer_at(table + 48 * n, 4), integer_at(table + 48 * n, 5)
