"""The steps of a chunk of up to 16 tokens, which the forward and backward kernels share.

With G[i, j] the decay from token j to token i, e that from the chunk's start and f that to its end:

    Y = V - diag(e) K S - (G * K K^T below the diagonal) U      U = diag(beta) Y
    O = diag(e) Q S + (G * Q K^T) U                             S <- e_last S + K^T diag(f) U

Q and K are held transposed, with a lane for each token. The state is cut into panels of 16 columns, and each fits the
first-level cache. A panel and the transposes have `depth` rows: K, padded with zeros to a whole number of tiles.
"""

import math

from numpy import float32

from deltaflux.ops.delta_rule.cpu.call import Call, Task
from deltaflux.runtime.cpu.panels import read_tiles, write_tiles
from deltaflux.runtime.cpu.tiles import Fetch, contract, decay_and_add_product, solve_lower
from deltaflux.runtime.cpu.vectors import (
    LANES,
    Rows,
    Vector,
    exp,
    jit,
    lane_numbers,
    out_of_line,
    sigmoid,
    softplus,
    splat,
    sqrt,
    total,
    where_below,
)
from deltaflux.runtime.cpu.views import View, locate, read_matrix

CHUNK = LANES

# Places in a workspace. Tiles: K K^T, Q K^T, G, the first two times G with column j times beta_j, and a temporary.
GRAM, SCORES, DECAY, SOLVE, MIX, SPARE = range(0, 6 * CHUNK, CHUNK)
# Vectors, with a lane for each token. STEP is exp(g), SINCE is e, UNTIL is f, and WRITES is f beta.
RAW, RAW_BETA, GATE, STEP, BETA, SINCE, UNTIL, WRITES, RATE, BIAS = range(6 * CHUNK, 6 * CHUNK + 10)
FIXED = 7 * CHUNK


@jit
def dot(x: Rows, y: Rows, count: int) -> Vector:
    """The sum of x[r] y[r], lane by lane, for a multiple of 4 rows."""
    out_of_line()
    a = b = c = d = splat(0)
    for r in range(0, count, 4):
        a, b, c, d = a + x[r] * y[r], b + x[r + 1] * y[r + 1], c + x[r + 2] * y[r + 2], d + x[r + 3] * y[r + 3]
    return (a + b) + (c + d)


@jit
def multiply(to: Rows, a: Rows, b: Rows, depth: int, height: int, fetch: Fetch) -> None:
    """The first `height` rows of a^T b."""
    out_of_line()
    contract(to, a, b, depth, height, fetch)


@jit
def update(new: Rows, old: Rows, keep: float32, change: float32, panel: Rows, tile: Rows, depth: int, n: int) -> None:
    """new = (keep + change) old + panel tile, over n tokens."""
    out_of_line()
    for r in range(0, depth, CHUNK):
        decay_and_add_product(new + r, old + r, keep, change, panel + r, tile, n)


@jit
def load_unit(call: Call, x: View, address: int, n: int, to: Rows, depth: int, scale: float) -> Vector:
    """Queries or keys as the rule uses them. Returns the factor of each token's normalisation."""
    out_of_line()
    read_tiles(x, address, n, call.keys, to, LANES, True)
    factor = 1 / sqrt(dot(to, to, depth) + 1e-6) if call.normalize else splat(1)
    if call.normalize or scale != 1:
        scaled = factor * scale
        for r in range(depth):
            to[r] *= scaled
    return factor


@jit
def load_chunk(call: Call, w: Rows, q: int, k: int, n: int, queries: Rows, depth: int) -> tuple[Vector, Vector]:
    """Fill Q^T and after it K^T from these addresses, and GRAM and SCORES. Returns the factors of `load_unit`."""
    keys, nothing = queries + depth, (k, 0, 0)
    query_factor = load_unit(call, call.q, q, n, queries, depth, call.scale)
    key_factor = load_unit(call, call.k, k, n, keys, depth, 1.0)
    multiply(w + GRAM, keys, keys, call.keys, CHUNK, nothing)
    multiply(w + SCORES, queries, keys, call.keys, CHUNK, nothing)
    return query_factor, key_factor


@jit
def load_states(call: Call, x: View, task: Task, to: Rows, pitch: int) -> None:
    """A task's columns of each of its heads, as panels that start `pitch` rows apart."""
    out_of_line()
    for m in range(call.members):
        for r in range(0, call.keys, LANES):
            address, tiles = locate(x, task.slot, task.head + m, r, task.column), to + (m * task.panels * pitch + r)
            read_tiles(x, address, min(LANES, call.keys - r), task.width, tiles, pitch, False)


@jit
def store_states(call: Call, x: View, task: Task, panels: Rows, pitch: int) -> None:
    """The reverse of `load_states`."""
    out_of_line()
    for m in range(call.members if x.address else 0):
        for r in range(0, call.keys, LANES):
            address, tiles = locate(x, task.slot, task.head + m, r, task.column), panels + (m * task.panels * pitch + r)
            write_tiles(x, address, min(LANES, call.keys - r), task.width, tiles, pitch, False)


@jit
def load_gates(call: Call, w: Rows, batch: int, head: int, token: int, n: int) -> None:
    """Fill GATE and BETA, and for a raw gate RAW = g + dt_bias and RATE = -exp(A_log). Later gates are 0."""
    out_of_line()
    read_matrix(call.g, locate(call.g, batch, head, 0, token), 1, n, w + GATE, 1, 1)
    read_matrix(call.beta, locate(call.beta, batch, head, 0, token), 1, n, w + BETA, 1, 1)
    if call.A_log.address:
        read_matrix(call.A_log, call.A_log.address + head * call.A_log.head, 1, 1, w + RATE, 1, 1)
        read_matrix(call.dt_bias, call.dt_bias.address + head * call.dt_bias.head, 1, 1, w + BIAS, 1, 1)
        w[RAW], w[RATE] = w[GATE] + w[BIAS, 0], 0 - exp(splat(w[RATE, 0]))
        w[GATE] = where_below(lane_numbers(), n, w[RATE] * softplus(w[RAW]), splat(0))
    if call.beta_range:
        w[RAW_BETA], w[BETA] = w[BETA], call.beta_range * sigmoid(w[BETA])


@jit
def decay_parts(g: float) -> tuple[float32, float32]:
    """exp(g) as keep + change. Near 1, keep is exactly 1, so that the same rounding does not build up step by step."""
    return (float32(1), float32(math.expm1(g))) if g > -1 / 16 else (float32(math.exp(g)), float32(0))


@jit
def prepare_head(call: Call, w: Rows, batch: int, head: int, token: int, n: int) -> tuple[float32, float32]:
    """Fill the vectors, DECAY, SOLVE and MIX, and return the parts of the whole chunk's decay.

    Decays are products of each token's own: a difference of running sums fails after strong decay.
    """
    out_of_line()
    load_gates(call, w, batch, head, token, n)
    w[STEP] = exp(w[GATE])
    row, since = splat(0), float32(1)
    for i in range(CHUNK):
        since *= w[STEP, i]
        row = where_below(lane_numbers(), i, row * w[STEP, i], where_below(lane_numbers(), i + 1, splat(1), splat(0)))
        weights = row * w[BETA]
        w[SINCE, i], w[DECAY + i], w[SOLVE + i], w[MIX + i] = since, row, weights * w[GRAM + i], weights * w[SCORES + i]
    w[UNTIL], w[WRITES] = row, weights
    return decay_parts(total(w[GATE]))


@jit
def advance(
    w: Rows, keys: Rows, depth: int, n: int, old: Rows, new: Rows, y: Rows, keep: float32, change: float32
) -> None:
    """Take one panel of the state through the chunk, given K S in SPARE. The tile y changes from V to Y."""
    out_of_line()
    spare = w + SPARE
    for i in range(n):
        y[i] -= w[SINCE, i] * spare[i]
    solve_lower(y, w + SOLVE)
    for i in range(n):
        spare[i] = w[WRITES, i] * y[i]
    update(new, old, keep, change, keys, spare, depth, n)
