"""The token-by-token kernel, for the recurrent form and decode. A task takes a slice of V of some value heads.

The state keeps its order in memory. Where it is float32 with dense rows, a step reads and writes it where it lies;
any other goes through the workspace. A step reads the state once for both S^T k and S^T q, and then updates it:

    u = beta (v - exp(g) S^T k)      o = exp(g) S^T q + (q . k) u      S <- exp(g) S + k u^T
"""

import math
from typing import NamedTuple

from numpy import float32

from deltaflux.ops.delta_rule.cpu.call import Call, Split, find_route, find_task
from deltaflux.ops.delta_rule.cpu.chunks import BETA, CHUNK, FIXED, GATE, decay_parts, load_gates
from deltaflux.runtime.cpu.kernel import Kernel
from deltaflux.runtime.cpu.panels import clear
from deltaflux.runtime.cpu.vectors import LANES, Rows, address_of, jit, out_of_line, rows_at, splat, total, vectors
from deltaflux.runtime.cpu.views import (
    FLOAT32,
    View,
    locate,
    prefetch,
    read_matrix,
    read_strided,
    write_matrix,
    write_strided,
)

_BYTES = 4 * LANES
Matrix = tuple[int, int, int, int, int, int, int, int]
"""As `read_strided` takes it."""


class State(NamedTuple):
    old: Rows
    old_pitch: int
    new: Rows
    new_pitch: int
    height: int  # A multiple of 4.
    width: int  # In vectors.


def workspace(call: Call, split: Split) -> int:
    return FIXED + 2 * vectors(call.keys) + split.span * (3 + LANES * vectors(call.keys))


@jit
def find_matrix(x: View, slot: int, head: int, column: int, keys: int, values: int, by_values: bool) -> Matrix:
    """Some columns of a state, with rows along V or along K. Slot -1 reads as zeros and takes nothing."""
    address, dtype = locate(x, slot, head, 0, column), x.dtype if slot >= 0 else -1
    if by_values:
        return address, dtype, x.column, x.row, values, keys, vectors(keys), 1
    return address, dtype, x.row, x.column, keys, values, vectors(values), 1


@jit
def in_place(matrix: Matrix) -> bool:
    _, dtype, pitch, stride, height, width, _, _ = matrix
    return dtype == FLOAT32 and stride == 4 and pitch % _BYTES == 0 and height % 4 == 0 and width % LANES == 0


@jit
def place(matrix: Matrix, staged: Rows, direct: bool) -> tuple[Rows, int]:
    """Where a step finds the rows, and their pitch."""
    return (rows_at(matrix[0]), matrix[2] // _BYTES) if direct else (staged, matrix[6])


@jit
def padded_height(matrix: Matrix) -> int:
    return (matrix[4] + 3) // 4 * 4


@jit
def stage(matrix: Matrix, to: Rows) -> None:
    read_strided(matrix, to)
    clear(to + matrix[4] * matrix[6], (padded_height(matrix) - matrix[4]) * matrix[6])


@jit
def _inner(x: Rows, y: Rows, count: int) -> float:
    result = splat(0)
    for c in range(count):
        result += x[c] * y[c]
    return total(result)  # type: ignore[no-any-return]


@jit
def load_unit(call: Call, x: View, address: int, to: Rows, scale: float) -> float:
    """Returns the factor that it applied."""
    out_of_line()
    read_matrix(x, address, 1, call.keys, to, 1, 1)
    if call.normalize:
        scale /= math.sqrt(_inner(to, to, vectors(call.keys)) + 1e-6)
    for c in range(vectors(call.keys)):
        to[c] *= scale
    return scale


@jit
def _fetch_ahead(x: Rows) -> None:
    """Two lines of the next page, where the processor's own prefetching stops."""
    prefetch(address_of(x) + 4096)
    prefetch(address_of(x) + 4096 + _BYTES)


@jit
def update_rows(state: State, first: int, end: int, keep: float32, change: float32, down: Rows, across: Rows) -> None:
    """Decay some rows, and add the outer product of a vector down them and one across them.

    It starts with the last, which are likeliest to be in the first-level cache still.
    """
    old, pitch, new, new_pitch, _, width = state
    for r in range(end - 2, first - 2, -2):
        a, b = down[0, r], down[0, r + 1]
        for c in range(width):
            s0, s1, y = old[r * pitch + c], old[(r + 1) * pitch + c], across[c]
            if keep == 1:
                s0, s1 = s0 + (change * s0 + a * y), s1 + (change * s1 + b * y)
            else:
                s0, s1 = keep * s0 + a * y, keep * s1 + b * y
            new[r * new_pitch + c], new[(r + 1) * new_pitch + c] = s0, s1


@jit
def _step_by_keys(state: State, q: Rows, k: Rows, u: Rows, o: Rows, g: float, beta: float) -> None:
    """Rows go along K. `u` comes as v, and `o` has room for twice its size."""
    out_of_line()
    old, pitch, _, _, height, width = state
    keep, change = decay_parts(g)
    recalled = o + width
    clear(o, 2 * width)
    for r in range(0, height, 2):
        k0, k1, q0, q1 = k[0, r], k[0, r + 1], q[0, r], q[0, r + 1]
        for c in range(width):
            s0, s1 = old[r * pitch + c], old[(r + 1) * pitch + c]
            recalled[c], o[c] = recalled[c] + k0 * s0 + k1 * s1, o[c] + q0 * s0 + q1 * s1
            _fetch_ahead(old + (r * pitch + 2 * c))
    score = _inner(q, k, vectors(height))
    for c in range(width):
        u[c] = beta * (u[c] - (keep + change) * recalled[c])
        o[c] = (keep + change) * o[c] + score * u[c]
    update_rows(state, 0, height, keep, change, k, u)


@jit
def _step_by_values(state: State, q: Rows, k: Rows, u: Rows, o: Rows, g: float, beta: float) -> None:
    """Rows go along V, so a few at a time can be finished while they are in the first-level cache."""
    out_of_line()
    old, pitch, _, _, height, width = state
    keep, change = decay_parts(g)
    decay, score = keep + change, _inner(q, k, width)
    for first in range(0, height, 4):
        for r in range(first, first + 4, 2):
            k0 = k1 = q0 = q1 = splat(0)
            for c in range(width):
                s0, s1 = old[r * pitch + c], old[(r + 1) * pitch + c]
                k0, k1, q0, q1 = k0 + k[c] * s0, k1 + k[c] * s1, q0 + q[c] * s0, q1 + q[c] * s1
                _fetch_ahead(old + (r * pitch + 2 * c))
            u0, u1 = beta * (u[0, r] - decay * total(k0)), beta * (u[0, r + 1] - decay * total(k1))
            u[0, r], u[0, r + 1] = u0, u1
            o[0, r], o[0, r + 1] = decay * total(q0) + score * u0, decay * total(q1) + score * u1
        if first:
            update_rows(state, first - 4, first, keep, change, u, k)
    update_rows(state, height - 4, height, keep, change, u, k)


@jit
def step(state: State, by_values: bool, q: Rows, k: Rows, u: Rows, o: Rows, g: float, beta: float) -> None:
    if by_values:
        _step_by_values(state, q, k, u, o, g, beta)
    else:
        _step_by_keys(state, q, k, u, o, g, beta)


@jit
def recurrent(call: Call, index: int, w: Rows) -> None:
    out_of_line()
    batch, start, end, slot, first, _, column, values, panels, _ = find_task(call, index)
    final_slot, number = find_route(call, index)
    q = w + FIXED
    k = q + vectors(call.keys)
    u = k + vectors(call.keys)
    o = u + panels
    staged, initial, final = o + 2 * panels, call.initial, call.final
    by_values = final.row < final.column if final.address else initial.row < initial.column

    for head in range(first, first + call.members):
        source = find_matrix(initial, slot, head, column, call.keys, values, by_values)
        target = find_matrix(final, final_slot, head, column, call.keys, values, by_values)
        if number < 0 or (start == end and source[0] == target[0]):
            clear(o, panels)
            write_matrix(call.o, locate(call.o, batch, head, start, column), end - start, values, o, 0, 1)
            continue
        reads_in_place, writes_in_place = start < end and in_place(source), start < end and in_place(target)
        if not reads_in_place:
            stage(source, staged)
        old, new = place(source, staged, reads_in_place), place(target, staged, writes_in_place)
        for token in range(start, end):
            lane = (token - start) % CHUNK
            if lane == 0:
                load_gates(call, w, batch, head, token, min(CHUNK, end - token))
            if head == first or head % call.group == 0 or end > start + 1:  # Or they are still loaded.
                load_unit(call, call.q, locate(call.q, batch, head // call.group, token, 0), q, call.scale)
                load_unit(call, call.k, locate(call.k, batch, head // call.group, token, 0), k, 1.0)
            read_matrix(call.v, locate(call.v, batch, head, token, column), 1, values, u, 1, 1)
            state = State(old[0], old[1], new[0], new[1], padded_height(source), source[6])
            step(state, by_values, q, k, u, o, w[GATE, lane], w[BETA, lane])
            write_matrix(call.o, locate(call.o, batch, head, token, column), 1, values, o, 1, 1)
            old = new
        if not writes_in_place:
            write_strided(target, staged)


KERNEL = Kernel(recurrent, Call)
