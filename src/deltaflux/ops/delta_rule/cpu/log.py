"""Flush and commit a cache's log. The marks are read and written here, so the kernel only applies entries."""

import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from deltaflux.ops.delta_rule.cpu.chunks import decay_parts
from deltaflux.ops.delta_rule.cpu.recurrent import (
    State,
    find_matrix,
    in_place,
    padded_height,
    place,
    stage,
    update_rows,
)
from deltaflux.ops.delta_rule.log import Log, Upkeep, check_accepted, pack, unpack
from deltaflux.ops.drafts.cpu import list_rows
from deltaflux.runtime.cpu.kernel import Kernel, Launch, threads_for
from deltaflux.runtime.cpu.sequences import list_sequences
from deltaflux.runtime.cpu.vectors import LANES, Rows, jit, vectors
from deltaflux.runtime.cpu.views import View, integer_at, locate, read_matrix, view, write_strided
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.sequences import check_slots

_LN_2 = math.log(2)


class Entries(NamedTuple):
    """Rows go along the ring."""

    logged_keys: View
    updates: View
    decays: View


class _Flush(NamedTuple):
    state: View
    log: Entries
    heads: int
    group: int
    keys: int
    values: int
    capacity: int
    table: int  # The address of a slot, its start and its pending count, for each that has entries.


def describe_log(log: Log | None) -> Entries:
    if log is None:
        return Entries(View(), View(), View())
    return Entries(view(log.keys, 0, 2, 1, 3), view(log.updates, 0, 2, 1, 3), view(log.decays, 0, 2, 1, None))


@jit
def _flush(call: _Flush, index: int, w: Rows) -> None:
    row, head, log = index // call.heads * 3, index % call.heads, call.log
    slot, start, pending = integer_at(call.table, row), integer_at(call.table, row + 1), integer_at(call.table, row + 2)
    by_values = call.state.row < call.state.column
    matrix = find_matrix(call.state, slot, head, 0, call.keys, call.values, by_values)
    k, u = w + 1, w + (1 + vectors(call.keys))
    staged, direct = u + vectors(call.values), in_place(matrix)
    if not direct:
        stage(matrix, staged)
    rows, pitch = place(matrix, staged, direct)
    state = State(rows, pitch, rows, pitch, padded_height(matrix), matrix[6])
    for j in range(start, start + pending):
        entry = j % call.capacity
        read_matrix(log.logged_keys, locate(log.logged_keys, slot, head // call.group, entry, 0), 1, call.keys, k, 1, 1)
        read_matrix(log.updates, locate(log.updates, slot, head, entry, 0), 1, call.values, u, 1, 1)
        read_matrix(log.decays, locate(log.decays, slot, head, entry, 0), 1, 1, w, 1, 1)
        keep, change = decay_parts(w[0, 0] * _LN_2)
        update_rows(state, 0, state.height, keep, change, u if by_values else k, k if by_values else u)
    if not direct:
        write_strided(matrix, staged)


_KERNEL = Kernel(_flush, _Flush)


def flusher(state: Tensor, log: Log, state_v_first: bool) -> Callable[[Tensor, Log, Iterable[int]], None]:
    """A function that flushes slots of a cache with these layouts."""
    _, capacity, key_heads, keys = log.keys.shape
    _, _, heads, values = log.updates.shape
    matrices = view(state.mT if state_v_first else state, 0, 1, 2, 3)
    run = _KERNEL.bind(_Flush(matrices, describe_log(log), heads, heads // key_heads, keys, values, capacity, 0))
    workspace = 1 + vectors(keys) + vectors(values) + LANES * vectors(keys) * vectors(values)

    def flush(state: Tensor, log: Log, slots: Iterable[int]) -> None:
        marks, table = log.marks.numpy(), array("q")
        for slot in slots:
            start, pending, drafted = unpack(int(marks[slot, 0, 0]))
            if pending:
                table.extend((slot, start, pending))
                marks[slot] = pack((start + pending) % capacity, 0, drafted)
        if tasks := len(table) // 3 * heads:
            run((state, *log[:3]), tasks, threads_for(tasks * keys * values), workspace, table=table.buffer_info()[0])

    return flush


def plan_flush(call: Upkeep, gpu: Gpu) -> list[Launch]:
    flush, scalars = flusher(call.state, call.log, call.state_v_first), call[-3:]

    def start(tensors: Sequence[Any]) -> None:
        given = Upkeep._make((*tensors, *scalars))
        slots: Any = range(len(given.state))
        if given.state_indices is not None:
            slots = {slot for slot in given.state_indices.tolist() if slot > given.padding}
            if max(slots, default=-1) >= len(given.state):
                check_slots(given.state_indices, len(given.state))
        flush(given.state, given.log, slots)

    return [Launch(start, call[:-3])]


def plan_commit(call: Upkeep, gpu: Gpu) -> list[Launch]:
    capacity, scalars = call.log.capacity, call[-3:]

    def start(tensors: Sequence[Any]) -> None:
        given, accepted = Upkeep._make((*tensors, *scalars)), tensors[-1]
        marks, paths, counts = given.marks.numpy(), given.paths.numpy(), accepted.tolist()
        sequences = list_sequences(given.sequences, 0, None, given.slots, len(marks))
        rows = [(slot, counts[n], *unpack(int(marks[slot, 0, 0]))) for n, _, _, slot in list_rows(sequences)]
        if any(not 0 <= count <= drafted for _, count, _, _, drafted in rows):
            check_accepted(given.log, given.routes().target, accepted)
        for slot, count, first, pending, _ in rows:
            path = int(paths[slot, count - 1])
            kept = [token for token in range(count) if path >> token & 1]
            for depth, token in enumerate(kept):
                for x in given.log[:3] if depth < token else ():
                    x[slot, (first + pending + depth) % capacity] = x[slot, (first + pending + token) % capacity]
            marks[slot] = pack(first, pending + len(kept), 0)

    return [Launch(start, call[:-3])]
