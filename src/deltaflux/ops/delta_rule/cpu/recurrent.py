"""The token-by-token kernel, for the recurrent form and decode. A task takes a slice of V of one value head.

The state keeps its order in memory. Where it is float32 with dense rows, a step reads and writes it where it lies;
any other goes through the workspace.
"""

import math

from deltaflux.ops.delta_rule.cpu.call import Call, Split, share
from deltaflux.ops.delta_rule.cpu.chunks import BETA, CHUNK, FIXED, GATE, clear, decay_parts, load_gates, locate_state
from deltaflux.runtime.cpu.kernel import Kernel
from deltaflux.runtime.cpu.sequences import sequence
from deltaflux.runtime.cpu.vectors import LANES, Rows, jit, rows_at, splat, total, vectors
from deltaflux.runtime.cpu.views import FLOAT32, View, locate, read_matrix, write_matrix

_BYTES = 4 * LANES


def workspace(call: Call, split: Split) -> int:
    return FIXED + 2 * vectors(call.keys) + split.span * (3 + LANES * vectors(call.keys))


@jit
def _lies_ready(x: View, height: int, width: int) -> bool:
    return x.dtype == FLOAT32 and x.column == 4 and x.row % _BYTES == 0 and height % 4 == 0 and width % LANES == 0


@jit
def _inner(x: Rows, y: Rows, count: int) -> float:
    result = splat(0)
    for c in range(count):
        result += x[c] * y[c]
    return total(result)  # type: ignore[no-any-return]


@jit
def _load_unit(call: Call, x: View, address: int, to: Rows, scale: float) -> None:
    read_matrix(x, address, 1, call.keys, to, 1, 1)
    count = vectors(call.keys)
    if call.normalize:
        scale /= math.sqrt(_inner(to, to, count) + 1e-6)
    for c in range(count):
        to[c] *= scale


@jit
def _step_by_keys(
    old: Rows,
    old_pitch: int,
    new: Rows,
    pitch: int,
    height: int,
    count: int,
    q: Rows,
    k: Rows,
    u: Rows,
    o: Rows,
    g: float,
    beta: float,
) -> None:
    """Rows go along K, four at a time. `u` comes as v. `o` has room for twice its size."""
    keep, change = decay_parts(g)
    recalled = o + count
    clear(o, 2 * count)
    for r in range(0, height, 4):
        for c in range(count):
            x, y = recalled[c], o[c]
            for i in range(4):
                row = old[(r + i) * old_pitch + c]
                x, y = x + k[0, r + i] * row, y + q[0, r + i] * row
            recalled[c], o[c] = x, y
    score = _inner(q, k, vectors(height))
    for c in range(count):
        u[c] = beta * (u[c] - (keep + change) * recalled[c])
        o[c] = (keep + change) * o[c] + score * u[c]
    for r in range(height):
        key = k[0, r]
        for c in range(count):
            row = old[r * old_pitch + c]
            new[r * pitch + c] = keep * row + (change * row + key * u[c])


@jit
def _step_by_values(
    old: Rows,
    old_pitch: int,
    new: Rows,
    pitch: int,
    height: int,
    count: int,
    q: Rows,
    k: Rows,
    u: Rows,
    o: Rows,
    g: float,
    beta: float,
) -> None:
    """Rows go along V, two at a time. `u` comes as v."""
    keep, change = decay_parts(g)
    score = _inner(q, k, count)
    for r in range(0, height, 2):
        upper, lower = old + r * old_pitch, old + (r + 1) * old_pitch
        ka = kb = qa = qb = splat(0)
        for c in range(count):
            ka, kb, qa, qb = ka + k[c] * upper[c], kb + k[c] * lower[c], qa + q[c] * upper[c], qb + q[c] * lower[c]
        a, b = beta * (u[0, r] - (keep + change) * total(ka)), beta * (u[0, r + 1] - (keep + change) * total(kb))
        o[0, r], o[0, r + 1] = (keep + change) * total(qa) + score * a, (keep + change) * total(qb) + score * b
        for c in range(count):
            x, y, key = upper[c], lower[c], k[c]
            new[r * pitch + c] = keep * x + (change * x + a * key)
            new[(r + 1) * pitch + c] = keep * y + (change * y + b * key)


@jit
def recurrent(call: Call, index: int, w: Rows) -> None:
    number, head, _, column, values = share(call, index)
    batch, start, end, slot = sequence(call.table, number)
    key_head, depth, panels = head // call.group, vectors(call.keys), vectors(values)
    q = w + FIXED
    k = q + depth
    u = k + depth
    o = u + panels
    if slot < 0:
        clear(o, panels)
        write_matrix(call.o, locate(call.o, batch, head, start, column), end - start, values, o, 0, 1)
        return
    source = locate_state(call, call.initial, slot, head, column)
    target = locate_state(call, call.final, slot, head, column)
    if start == end and source == target:
        return

    height, width = (values, call.keys) if call.transposed else (call.keys, values)
    count, padded = vectors(width), -(-height // 4) * 4
    old = new = o + 2 * panels
    old_pitch = pitch = count
    if start < end and _lies_ready(call.initial, height, width):
        old, old_pitch = rows_at(source), call.initial.row // _BYTES
    else:
        read_matrix(call.initial, source, height, width, old, count, 1)
        clear(old + height * count, (padded - height) * count)
    direct = start < end and _lies_ready(call.final, height, width)
    if direct:
        new, pitch = rows_at(target), call.final.row // _BYTES

    for token in range(start, end):
        lane = (token - start) % CHUNK
        if lane == 0:
            load_gates(call, w, batch, head, token, min(CHUNK, end - token))
        _load_unit(call, call.q, locate(call.q, batch, key_head, token, 0), q, call.scale)
        _load_unit(call, call.k, locate(call.k, batch, key_head, token, 0), k, 1.0)
        read_matrix(call.v, locate(call.v, batch, head, token, column), 1, values, u, 1, 1)
        if call.transposed:
            _step_by_values(old, old_pitch, new, pitch, padded, count, q, k, u, o, w[GATE, lane], w[BETA, lane])
        else:
            _step_by_keys(old, old_pitch, new, pitch, padded, count, q, k, u, o, w[GATE, lane], w[BETA, lane])
        write_matrix(call.o, locate(call.o, batch, head, token, column), 1, values, o, 1, 1)
        old, old_pitch = new, pitch
    if call.final.address and not direct:
        write_matrix(call.final, target, height, width, new, count, 1)


KERNEL = Kernel(recurrent, Call)
