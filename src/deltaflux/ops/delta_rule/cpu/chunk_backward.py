"""The backward kernel. Its tasks are those of the chunked forward kernel, whose notation it uses.

A task runs forward once, keeping the state at the start of each segment of chunks. It then takes the segments in
reverse: it runs one again, keeping each chunk's S and Y, and goes back through it with the state's gradient D:

    Z = (G * Q K^T)^T dO + diag(f) K D - (G * K K^T below the diagonal)^T dV       dV = diag(beta) Z
    F = G * dO U^T        M = -G * dV U^T below the diagonal                       dbeta = rows of Z * Y, summed
    dQ = diag(e) dO S^T + F K      dK = -diag(e) dV S^T + diag(f) U D^T + F^T Q + (M + M^T) K
    D <- e_last D + Q^T diag(e) dO - K^T diag(e) dV

The gradient of g_t sums the terms whose decay spans token t, and no others, so nothing cancels under strong decay.
"""

from typing import NamedTuple

from numpy import float32

from deltaflux.ops.delta_rule.cpu.call import Call, Split, share
from deltaflux.ops.delta_rule.cpu.chunks import (
    BETA,
    CHUNK,
    DECAY,
    FIXED,
    GATE,
    GRAM,
    MIX,
    RATE,
    RAW,
    RAW_BETA,
    SCORES,
    SINCE,
    SOLVE,
    SPARE,
    UNTIL,
    WRITES,
    advance,
    clear,
    dot,
    load_state,
    load_unit,
    locate_state,
    prefetch_rows,
    prepare_head,
    store_state,
    transpose_tiles,
)
from deltaflux.runtime.cpu.kernel import Kernel
from deltaflux.runtime.cpu.sequences import sequence
from deltaflux.runtime.cpu.tiles import add_product, contract, decay_and_add_product, transpose
from deltaflux.runtime.cpu.vectors import (
    LANES,
    Rows,
    Vector,
    jit,
    lane_numbers,
    sigmoid,
    splat,
    total,
    vectors,
    where_below,
)
from deltaflux.runtime.cpu.views import View, locate, read_matrix, write_matrix


class Backward(NamedTuple):
    """Where several tasks add to one gradient, each has its own place: the next head, or the next of the batch."""

    call: Call
    q: View  # A head for each task of a sequence.
    k: View
    v: View
    g: View  # A head for each value head and slice, in these four.
    beta: View
    A_log: View  # Each token's term.
    dt_bias: View
    initial: View
    segment: int  # In chunks.


# More tiles. Over a head's panels: the sums of U dO^T, -U dV^T and Z * Y. Over a task's heads: F^T and M^T.
SCORE_SUM, GRAM_SUM, BETA_SUM, SCORE_TOTAL, GRAM_TOTAL, LEFT, RIGHT = range(FIXED, FIXED + 7 * CHUNK, CHUNK)
# Panels, numbered from PANELS: Q^T, K^T, their gradients, and one head's three products with S and D.
PANELS = FIXED + 7 * CHUNK
QUERIES, KEYS, GRAD_QUERIES, GRAD_KEYS, READ, RECALL, WRITE, PANEL_COUNT = range(8)


def snapshot_size(call: Call, split: Split) -> int:
    """Each panel of a state is followed by its tile of Y."""
    return split.members * split.span * CHUNK * (vectors(call.keys) + 1)


def workspace(call: Call, split: Split, segment: int, chunks: int) -> int:
    snapshots = 1 + segment + -(-chunks // segment)
    return PANELS + CHUNK * (PANEL_COUNT * vectors(call.keys) + split.span) + snapshots * snapshot_size(call, split)


@jit
def _add_products(to: Rows, panel: Rows, tile: Rows, depth: int, count: int) -> None:
    for r in range(0, depth, CHUNK):
        add_product(to + r, panel + r, tile, count)


@jit
def _retreat(w: Rows, depth: int, n: int, state: Rows, d: Rows, tile: Rows, keep: float32, change: float32) -> None:
    """Take one panel of D back through the chunk, adding to the head's sums. The tile changes from dO to dV."""
    queries, keys = w + PANELS + QUERIES * depth, w + PANELS + KEYS * depth
    y, u, spare, left, right = state + depth, w + WRITES, w + SPARE, w + LEFT, w + RIGHT
    contract(spare, keys, d, depth, n)
    clear(right + n, CHUNK - n)
    for j in range(n - 1, -1, -1):
        z, later = w[UNTIL, j] * spare[j] + w[MIX + j, j] * tile[j], splat(0)
        for i in range(n - 1, j, -1):
            z, later = z + w[MIX + i, j] * tile[i], later + w[SOLVE + i, j] * right[i]
        z -= later
        w[BETA_SUM + j] += z * y[j]
        right[j], u[j] = w[BETA, j] * z, w[BETA, j] * y[j]
    clear(u + n, CHUNK - n)

    transpose(left, u)
    _add_products(w + PANELS + WRITE * depth, d, left, depth, LANES)
    transpose(left, tile)
    _add_products(w + PANELS + READ * depth, state, left, depth, LANES)
    _add_products(w + SCORE_SUM, u, left, CHUNK, LANES)
    transpose(left, right)
    _add_products(w + PANELS + RECALL * depth, state, left, depth, LANES)
    _add_products(w + GRAM_SUM, u, left, CHUNK, LANES)

    for i in range(n):
        left[i], spare[i], tile[i] = w[SINCE, i] * tile[i], -w[SINCE, i] * right[i], right[i]
    for r in range(0, depth, CHUNK):
        decay_and_add_product(d + r, d + r, keep, change, queries + r, left, n)
    _add_products(d, keys, spare, depth, n)


@jit
def _finish_head(w: Rows, depth: int, n: int, through: float) -> Vector:
    """Add a head's sums to the task's, and return dg. `through` is the term that spans the whole chunk."""
    panels = w + PANELS
    queries, keys, read, recall, write = (
        panels,
        panels + depth,
        panels + READ * depth,
        panels + RECALL * depth,
        panels + WRITE * depth,
    )
    since, until = where_below(lane_numbers(), n, w[SINCE], splat(0)), w[UNTIL]
    for r in range(depth):
        panels[GRAD_QUERIES * depth + r] += since * read[r]
        panels[GRAD_KEYS * depth + r] += until * write[r] - since * recall[r]
    w[SPARE] = since * (dot(queries, read, depth) - dot(keys, recall, depth))
    written = until * dot(keys, write, depth)

    # Row j of these tiles has a lane for each token i that reads it.
    transpose(w + LEFT, w + DECAY)
    transpose(w + RIGHT, w + SCORES)
    w[SPARE + 1] = written
    spanning = w[SPARE]  # For each reader, the terms from before token t.
    for t in range(n):
        readers = where_below(lane_numbers(), t, splat(0), spanning)
        w[SPARE + 2, t] = through + total(readers)
        decay = where_below(lane_numbers(), n, w[LEFT + t], splat(0))
        f = decay * w[SCORE_SUM + t]
        m = where_below(lane_numbers(), t + 1, splat(0), 0 - decay * w[GRAM_SUM + t])
        w[SCORE_TOTAL + t] += f
        w[GRAM_TOTAL + t] += m
        spanning += f * w[RIGHT + t] + m * w[GRAM + t]
        through += w[SPARE + 1, t]
    return w[SPARE + 2]


@jit
def _store_lanes(x: View, batch: int, head: int, token: int, n: int, w: Rows, lanes: Vector) -> None:
    w[SPARE] = lanes
    write_matrix(x, locate(x, batch, head, 0, token), 1, n, w + SPARE, 1, 1)


@jit
def _store_gates(b: Backward, w: Rows, batch: int, head: int, token: int, n: int, dg: Vector) -> None:
    transpose(w + BETA_SUM, w + BETA_SUM)
    dbeta = splat(0)
    for r in range(LANES):
        dbeta += w[BETA_SUM + r]
    if b.call.beta_range:
        dbeta *= w[BETA] * sigmoid(0 - w[RAW_BETA])
    if b.call.A_log.address:
        # A gate that resets the state has no gradient, however large it is.
        _store_lanes(b.A_log, batch, head, token, n, w, dg * where_below(w[GATE], -1e30, splat(0), w[GATE]))
        dg *= w[RATE] * sigmoid(w[RAW])
        _store_lanes(b.dt_bias, batch, head, token, n, w, dg)
    _store_lanes(b.g, batch, head, token, n, w, dg)
    _store_lanes(b.beta, batch, head, token, n, w, dbeta)


@jit
def _store_unit(
    call: Call, to: View, address: int, n: int, x: Rows, dx: Rows, depth: int, factor: Vector, scale: float
) -> None:
    """The reverse of `load_unit`, which gave x and the factor."""
    along = dot(x, dx, depth) / scale / scale if call.normalize and scale else splat(0)
    factor *= scale
    for r in range(depth):
        dx[r] = factor * (dx[r] - along * x[r]) if call.normalize else factor * dx[r]
    transpose_tiles(dx, dx, depth)
    write_matrix(to, address, n, call.keys, dx, 1, LANES)


@jit
def _forward_chunk(call: Call, w: Rows, index: int, token: int, n: int, old: Rows, new: Rows) -> None:
    """From one snapshot's state to another's, leaving Y in the first."""
    number, first, _, column, width = share(call, index)
    batch, depth, panels = sequence(call.table, number)[0], vectors(call.keys) * LANES, vectors(width)
    keys, pitch, k = w + PANELS + KEYS * depth, depth + CHUNK, locate(call.k, batch, first // call.group, token, 0)
    load_unit(call, call.k, k, n, keys, depth, 1.0)
    contract(w + GRAM, keys, keys, call.keys, n)
    for m in range(call.members):
        keep, change = prepare_head(call, w, batch, first + m, token, n)
        v = locate(call.v, batch, first + m, token, column)
        read_matrix(call.v, v, n, width, old + (m * panels * pitch + depth), 1, pitch)
        for p in range(panels):
            prefetch_rows(call.v, v + CHUNK * call.v.row + p * LANES * call.v.column, n)
            if m == 0:
                prefetch_rows(call.k, k + CHUNK * call.k.row + p * LANES * call.k.column, n)
            place = (m * panels + p) * pitch
            advance(w, keys, depth, n, old + place, new + place, old + place + depth, keep, change)


@jit
def _backward_chunk(b: Backward, w: Rows, index: int, token: int, n: int, snapshot: Rows, d: Rows) -> None:
    call = b.call
    number, first, part, column, width = share(call, index)
    batch, depth, panels = sequence(call.table, number)[0], vectors(call.keys) * LANES, vectors(width)
    queries, keys, tiles = w + PANELS + QUERIES * depth, w + PANELS + KEYS * depth, w + PANELS + PANEL_COUNT * depth
    dq, dk = w + PANELS + GRAD_QUERIES * depth, w + PANELS + GRAD_KEYS * depth
    q, k = locate(call.q, batch, first // call.group, token, 0), locate(call.k, batch, first // call.group, token, 0)
    query_factor = load_unit(call, call.q, q, n, queries, depth, call.scale)
    key_factor = load_unit(call, call.k, k, n, keys, depth, 1.0)
    contract(w + GRAM, keys, keys, call.keys, CHUNK)
    contract(w + SCORES, queries, keys, call.keys, CHUNK)
    clear(dq, 2 * depth)
    clear(w + SCORE_TOTAL, 2 * CHUNK)
    for m in range(call.members):
        head = first + m
        keep, change = prepare_head(call, w, batch, head, token, n)
        clear(w + SCORE_SUM, 3 * CHUNK)
        clear(w + PANELS + READ * depth, 3 * depth)
        clear(tiles, panels * CHUNK if n < CHUNK else 0)
        do, dv = locate(call.o, batch, head, token, column), locate(b.v, batch, head, token, column)
        read_matrix(call.o, do, n, width, tiles, 1, CHUNK)
        through = splat(0)
        for p in range(panels):
            prefetch_rows(call.o, do - CHUNK * call.o.row + p * LANES * call.o.column, n)
            prefetch_rows(b.v, dv + p * LANES * b.v.column, n)
            place = (m * panels + p) * (depth + CHUNK)
            through += dot(snapshot + place, d + place, depth)
            if m == 0:
                prefetch_rows(call.q, q - CHUNK * call.q.row + p * LANES * call.q.column, n)
            _retreat(w, depth, n, snapshot + place, d + place, tiles + p * CHUNK, keep, change)
        write_matrix(b.v, dv, n, width, tiles, 1, CHUNK)
        dg = _finish_head(w, depth, n, (keep + change) * total(through))
        _store_gates(b, w, batch, head * call.slices + part, token, n, dg)

    _add_products(dq, keys, w + SCORE_TOTAL, depth, n)
    transpose(w + LEFT, w + SCORE_TOTAL)
    _add_products(dk, queries, w + LEFT, depth, n)
    transpose(w + LEFT, w + GRAM_TOTAL)
    for i in range(n):
        w[LEFT + i] += w[GRAM_TOTAL + i]
    _add_products(dk, keys, w + LEFT, depth, n)
    task = first // call.members * call.slices + part
    _store_unit(call, b.q, locate(b.q, batch, task, token, 0), n, queries, dq, depth, query_factor, call.scale)
    _store_unit(call, b.k, locate(b.k, batch, task, token, 0), n, keys, dk, depth, key_factor, 1.0)


@jit
def chunk_backward(b: Backward, index: int, w: Rows) -> None:
    call, segment = b.call, b.segment
    number, first, _, column, width = share(call, index)
    _, start, end, slot = sequence(call.table, number)
    depth, panels, chunks = vectors(call.keys) * LANES, vectors(width), -((start - end) // CHUNK)
    pitch, segments = depth + CHUNK, -(-chunks // segment)
    size = call.members * panels * pitch
    # After D come the snapshots of a segment's later chunks and of its end, and then those that start each segment.
    d = w + PANELS + PANEL_COUNT * depth + panels * CHUNK
    starts = d + (1 + segment) * size
    for m in range(call.members):
        for x, to in ((call.final, d), (call.initial, starts)):
            load_state(
                call, x, locate_state(call, x, slot, first + m, column), width, to + m * panels * pitch, depth, pitch
            )

    for s in range(segments - 1):
        for c in range(segment):
            old, new = starts + (s + min(c, 1)) * size, starts + (s + 1) * size
            _forward_chunk(call, w, index, start + (s * segment + c) * CHUNK, CHUNK, old, new)
    for s in range(segments - 1, -1, -1):
        origin, count = start + s * segment * CHUNK, min(segment, chunks - s * segment)
        for c in range(count):
            snapshot, token = d + c * size if c else starts + s * size, origin + c * CHUNK
            _forward_chunk(call, w, index, token, min(CHUNK, end - token), snapshot, d + (c + 1) * size)
        for c in range(count - 1, -1, -1):
            snapshot, token = d + c * size if c else starts + s * size, origin + c * CHUNK
            _backward_chunk(b, w, index, token, min(CHUNK, end - token), snapshot, d)

    for m in range(call.members if b.initial.address else 0):
        address = locate_state(call, b.initial, slot, first + m, column)
        store_state(call, b.initial, address, width, d + m * panels * pitch, depth, pitch)


KERNEL = Kernel(chunk_backward, Backward)
