"""Go back through one chunk, given its first state S and its Y, with the gradient D of its last state.

In the notation of `chunks`:

    Z = (G * Q K^T)^T dO + diag(f) K D - (G * K K^T below the diagonal)^T dV       dV = diag(beta) Z
    F = G * dO U^T        M = -G * dV U^T below the diagonal                       dbeta = rows of Z * Y, summed
    dQ = diag(e) dO S^T + F K      dK = -diag(e) dV S^T + diag(f) U D^T + F^T Q + (M + M^T) K
    D <- e_last D + Q^T diag(e) dO - K^T diag(e) dV

The gradient of g_t sums the terms whose decay spans token t, and no others, so nothing cancels under strong decay.
"""

from typing import NamedTuple

from numpy import float32

from deltaflux.ops.delta_rule.cpu import chunks
from deltaflux.ops.delta_rule.cpu.call import Call, Task
from deltaflux.ops.delta_rule.cpu.chunks import BETA, CHUNK, DECAY, GRAM, MIX, SCORES, SINCE, SOLVE, SPARE, UNTIL, dot
from deltaflux.runtime.cpu.panels import clear, fetch_rows, prefetch_tiles, read_tiles, transpose_tile, write_tiles
from deltaflux.runtime.cpu.tiles import add_product, add_upper_product, solve_upper
from deltaflux.runtime.cpu.vectors import (
    Rows,
    Vector,
    jit,
    lane_numbers,
    out_of_line,
    sigmoid,
    splat,
    total,
    where_below,
)
from deltaflux.runtime.cpu.views import View, locate, write_matrix


class Backward(NamedTuple):
    """The gradients. Where several tasks have terms of one head, each writes a head of its own."""

    call: Call
    q: View
    k: View
    v: View
    g: View
    beta: View
    A_log: View  # Each token's term.
    dt_bias: View
    initial: View
    segment: int  # In chunks.


# More tiles: U dO^T, U dV^T and Z * Y, summed over a head's panels; F^T and M^T, summed over heads; and temporaries.
SCORE_SUM, GRAM_SUM, BETA_SUM, SCORE_TOTAL, GRAM_TOTAL, UPDATES, LEFT, RIGHT, PANELS = range(
    chunks.FIXED, chunks.FIXED + 9 * CHUNK, CHUNK
)
# Panels, numbered from PANELS: Q^T, K^T, their gradients, and a head's S dO^T, S dV^T and D U^T. Tiles of dO follow.
QUERIES, KEYS, GRAD_QUERIES, GRAD_KEYS, READ, RECALL, WRITE, TILES = range(8)


@jit
def _add_products(to: Rows, panel: Rows, tile: Rows, depth: int, count: int) -> None:
    out_of_line()
    for r in range(0, depth, CHUNK):
        add_product(to + r, panel + r, tile, count)


@jit
def _retreat(w: Rows, depth: int, n: int, state: Rows, d: Rows, tile: Rows, keep: float32, change: float32) -> None:
    """Take one panel of D back, given K D in SPARE, and add to the head's sums. The tile changes from dO to dV."""
    out_of_line()
    panels, y, u, spare, left, right = w + PANELS, state + depth, w + UPDATES, w + SPARE, w + LEFT, w + RIGHT
    queries, keys = panels + QUERIES * depth, panels + KEYS * depth
    for i in range(CHUNK):
        spare[i] *= w[UNTIL, i]
    add_upper_product(right, spare, w + MIX, tile)
    solve_upper(right, w + SOLVE)
    for i in range(CHUNK):
        w[BETA_SUM + i] += right[i] * y[i]
        right[i], u[i] = w[BETA, i] * right[i], w[BETA, i] * y[i]
    clear(u + n, CHUNK - n)

    transpose_tile(left, u)
    _add_products(panels + WRITE * depth, d, left, depth, CHUNK)
    transpose_tile(left, tile)
    _add_products(panels + READ * depth, state, left, depth, CHUNK)
    _add_products(w + SCORE_SUM, u, left, CHUNK, CHUNK)
    transpose_tile(left, right)
    _add_products(panels + RECALL * depth, state, left, depth, CHUNK)
    _add_products(w + GRAM_SUM, u, left, CHUNK, CHUNK)

    for i in range(n):
        left[i], spare[i], tile[i] = w[SINCE, i] * tile[i], -w[SINCE, i] * right[i], right[i]
    chunks.update(d, d, keep, change, queries, left, depth, n)
    _add_products(d, keys, spare, depth, n)


@jit
def _finish_head(w: Rows, depth: int, n: int, through: float) -> Vector:
    """Add a head's sums to the task's, and return dg. `through` is the term that spans the whole chunk."""
    out_of_line()
    panels, since, until = w + PANELS, w[SINCE], w[UNTIL]
    queries, keys = panels + QUERIES * depth, panels + KEYS * depth
    read, recall, write = panels + READ * depth, panels + RECALL * depth, panels + WRITE * depth
    for r in range(depth):
        panels[GRAD_QUERIES * depth + r] += since * read[r]
        panels[GRAD_KEYS * depth + r] += until * write[r] - since * recall[r]

    # Row t of these tiles has a lane for each token that reads what t wrote.
    transpose_tile(w + LEFT, w + DECAY)
    transpose_tile(w + RIGHT, w + SCORES)
    dg, written = w + SPARE, w + SPARE + 1
    written[0] = until * dot(keys, write, depth)
    spanning = since * (dot(queries, read, depth) - dot(keys, recall, depth))  # Each reader's terms from before t.
    for t in range(n):
        dg[0, t] = through + total(where_below(lane_numbers(), t, splat(0), spanning))
        f = w[LEFT + t] * w[SCORE_SUM + t]
        m = where_below(lane_numbers(), t + 1, splat(0), 0 - w[LEFT + t] * w[GRAM_SUM + t])
        w[SCORE_TOTAL + t] += f
        w[GRAM_TOTAL + t] += m
        spanning += f * w[RIGHT + t] + m * w[GRAM + t]
        through += written[0, t]
    return dg[0]


@jit
def _store_gates(b: Backward, w: Rows, batch: int, head: int, token: int, n: int, dg: Vector) -> None:
    out_of_line()
    transpose_tile(w + BETA_SUM, w + BETA_SUM)
    dbeta, gate = splat(0), w[chunks.GATE]
    for r in range(CHUNK):
        dbeta += w[BETA_SUM + r]
    if b.call.beta_range:
        dbeta *= w[BETA] * sigmoid(0 - w[chunks.RAW_BETA])
    # An infinite gate has a gradient of zero, and so does its rate.
    w[SPARE], w[SPARE + 1] = dbeta, dg * where_below(gate, -3e38, splat(0), gate)
    w[SPARE + 2] = w[SPARE + 3] = dg * w[chunks.RATE] * sigmoid(w[chunks.RAW]) if b.call.A_log.address else dg
    for row, x in enumerate((b.beta, b.A_log, b.dt_bias, b.g)):
        write_matrix(x, locate(x, batch, head, 0, token), 1, n, w + SPARE + row, 1, 1)


@jit
def _unnormalize(call: Call, x: Rows, dx: Rows, depth: int, factor: Vector, scale: float) -> None:
    """Take dx back through `load_unit`, which gave x and the factor."""
    out_of_line()
    along = dot(x, dx, depth) / scale / scale if call.normalize and scale else splat(0)
    factor *= scale
    for r in range(depth):
        dx[r] = factor * (dx[r] - along * x[r] if call.normalize else dx[r])


@jit
def backward_chunk(b: Backward, w: Rows, task: Task, token: int, n: int, snapshot: Rows, d: Rows) -> None:
    """In `snapshot` and `d`, each panel is followed by a tile, which in the first holds Y."""
    out_of_line()
    call, pitch = b.call, task.depth + CHUNK
    batch, _, _, _, first, part, column, width, panels, depth = task
    queries, keys, tiles = w + PANELS + QUERIES * depth, w + PANELS + KEYS * depth, w + PANELS + TILES * depth
    dq, dk = w + PANELS + GRAD_QUERIES * depth, w + PANELS + GRAD_KEYS * depth
    q, k = locate(call.q, batch, first // call.group, token, 0), locate(call.k, batch, first // call.group, token, 0)
    place = first // call.members * call.slices + part
    to_dq, to_dk = locate(b.q, batch, place, token, 0), locate(b.k, batch, place, token, 0)
    query_factor, key_factor = chunks.load_chunk(call, w, q, k, n, queries, depth)
    clear(dq, 2 * depth)
    clear(w + SCORE_TOTAL, 2 * CHUNK)
    for m in range(call.members):
        keep, change = chunks.prepare_head(call, w, batch, first + m, token, n)
        for i in range(CHUNK):  # Going back, beta scales the rows of one and no part of the other.
            w[SOLVE + i], w[MIX + i] = w[BETA, i] * w[DECAY + i] * w[GRAM + i], w[DECAY + i] * w[SCORES + i]
        clear(w + SCORE_SUM, 3 * CHUNK)
        clear(w + PANELS + READ * depth, 3 * depth)
        do, dv = locate(call.o, batch, first + m, token, column), locate(b.v, batch, first + m, token, column)
        read_tiles(call.o, do, n, width, tiles, CHUNK, False)
        through = splat(0)
        for p in range(panels):
            step, steps = m * panels + p, call.members * panels
            state, gradient = snapshot + step * pitch, d + step * pitch
            prefetch_tiles(call.o, do - CHUNK * call.o.row, CHUNK, width, p, panels)
            prefetch_tiles(call.q, q - CHUNK * call.q.row, CHUNK, call.keys, step, steps)
            prefetch_tiles(b.q, to_dq, n, call.keys, step, steps)
            through += dot(state, gradient, depth)
            following = state + (pitch if step + 1 < steps else pitch - 2 * steps * pitch)
            chunks.multiply(w + SPARE, keys, gradient, call.keys, CHUNK, fetch_rows(following, pitch, call.keys))
            _retreat(w, depth, n, state, gradient, tiles + p * CHUNK, keep, change)
            prefetch_tiles(b.v, dv, n, width, p, panels)
            prefetch_tiles(call.k, k - CHUNK * call.k.row, CHUNK, call.keys, step, steps)
            prefetch_tiles(b.k, to_dk, n, call.keys, step, steps)
        write_tiles(b.v, dv, n, width, tiles, CHUNK, False)
        dg = _finish_head(w, depth, n, (keep + change) * total(through))
        _store_gates(b, w, batch, (first + m) * call.slices + part, token, n, dg)

    _add_products(dq, keys, w + SCORE_TOTAL, depth, n)
    transpose_tile(w + LEFT, w + SCORE_TOTAL)
    _add_products(dk, queries, w + LEFT, depth, n)
    transpose_tile(w + LEFT, w + GRAM_TOTAL)
    for i in range(n):
        w[LEFT + i] += w[GRAM_TOTAL + i]
    _add_products(dk, keys, w + LEFT, depth, n)
    _unnormalize(call, queries, dq, depth, query_factor, call.scale)
    _unnormalize(call, keys, dk, depth, key_factor, 1.0)
    write_tiles(b.q, to_dq, n, call.keys, dq, CHUNK, True)
    write_tiles(b.k, to_dk, n, call.keys, dk, CHUNK, True)
