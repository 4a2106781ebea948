"""The steps of a chunk of up to 16 tokens, which the forward and backward kernels share.

With G[i, j] the decay from token j to token i, e that from the chunk's start and f that to its end:

    Y = V - diag(e) K S - (G * K K^T below the diagonal) U      U = diag(beta) Y
    O = diag(e) Q S + (G * Q K^T) U                             S <- e_last S + K^T diag(f) U

Q and K are held transposed, with a lane for each token. The state is cut into panels of 16 columns, and each fits the
first-level cache. A panel and the transposes have `depth` rows: K, padded with zeros to a whole number of tiles.
"""

import math

from numpy import float32

from deltaflux.ops.delta_rule.cpu.call import Call
from deltaflux.runtime.cpu.tiles import contract, decay_and_add_product, transpose
from deltaflux.runtime.cpu.vectors import (
    LANES,
    Rows,
    Vector,
    exp,
    jit,
    lane_numbers,
    sigmoid,
    softplus,
    splat,
    sqrt,
    total,
    where_below,
)
from deltaflux.runtime.cpu.views import View, locate, prefetch, read_matrix, write_matrix

CHUNK = LANES

# Places in a workspace. Tiles: K K^T, Q K^T, G, the products of G with the first two, U, and a temporary.
GRAM, SCORES, DECAY, SOLVE, MIX, WRITES, SPARE = range(0, 7 * CHUNK, CHUNK)
# Vectors, with a lane for each token.
RAW, RAW_BETA, GATE, STEP, BETA, SINCE, UNTIL, RATE, BIAS = range(7 * CHUNK, 7 * CHUNK + 9)
FIXED = 8 * CHUNK


@jit
def clear(x: Rows, count: int) -> None:
    for r in range(count):
        x[r] = splat(0)


@jit
def dot(x: Rows, y: Rows, count: int) -> Vector:
    """The sum of x[r] y[r], lane by lane, for a multiple of 4 rows."""
    a = b = c = d = splat(0)
    for r in range(0, count, 4):
        a, b, c, d = a + x[r] * y[r], b + x[r + 1] * y[r + 1], c + x[r + 2] * y[r + 2], d + x[r + 3] * y[r + 3]
    return (a + b) + (c + d)


@jit
def transpose_tiles(to: Rows, tiles: Rows, depth: int) -> None:
    for r in range(0, depth, CHUNK):
        transpose(to + r, tiles + r)


@jit
def prefetch_rows(x: View, address: int, count: int) -> None:
    """Rows of one head lie too far apart for the processor to foresee."""
    for r in range(count):
        prefetch(address + r * x.row)


@jit
def load_transposed(x: View, address: int, height: int, width: int, to: Rows, depth: int) -> None:
    """Up to 16 rows as a panel, with zeros in the other lanes."""
    if height < LANES:
        clear(to, depth)
    read_matrix(x, address, height, width, to, 1, LANES)
    transpose_tiles(to, to, depth)


@jit
def load_unit(call: Call, x: View, address: int, n: int, to: Rows, depth: int, scale: float) -> Vector:
    """Queries or keys as the rule uses them. Returns the factor of each token's normalisation."""
    load_transposed(x, address, n, call.keys, to, depth)
    factor = 1 / sqrt(dot(to, to, depth) + 1e-6) if call.normalize else splat(1)
    if call.normalize or scale != 1:
        scaled = factor * scale
        for r in range(depth):
            to[r] *= scaled
    return factor


@jit
def load_state(call: Call, x: View, address: int, width: int, to: Rows, depth: int, pitch: int) -> None:
    """`width` columns of a state, as panels that are `pitch` rows apart."""
    for p in range((width + LANES - 1) // LANES):
        if call.transposed:
            load_transposed(
                x, address + p * LANES * x.row, min(LANES, width - p * LANES), call.keys, to + p * pitch, depth
            )
        else:
            clear(to + p * pitch + call.keys, depth - call.keys)
    if not call.transposed:
        read_matrix(x, address, call.keys, width, to, 1, pitch)


@jit
def store_state(call: Call, x: View, address: int, width: int, panels: Rows, depth: int, pitch: int) -> None:
    """The reverse of `load_state`. It spoils the panels."""
    if not call.transposed:
        write_matrix(x, address, call.keys, width, panels, 1, pitch)
        return
    for p in range((width + LANES - 1) // LANES):
        panel = panels + p * pitch
        transpose_tiles(panel, panel, depth)
        write_matrix(x, address + p * LANES * x.row, min(LANES, width - p * LANES), call.keys, panel, 1, LANES)


@jit
def locate_state(call: Call, x: View, slot: int, head: int, column: int) -> int:
    return x.address + slot * x.batch + head * x.head + column * (x.row if call.transposed else x.column)


@jit
def load_gates(call: Call, w: Rows, batch: int, head: int, token: int, n: int) -> None:
    """Fill GATE and BETA, and for a raw gate RAW = g + dt_bias and RATE = -exp(A_log). Later gates are 0."""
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
    """Fill the gates, DECAY, SINCE, UNTIL, SOLVE and MIX, and return the parts of the whole chunk's decay.

    Decays are products of each token's own: a difference of running sums fails after strong decay.
    """
    load_gates(call, w, batch, head, token, n)
    w[STEP] = exp(w[GATE])
    row, since = splat(0), float32(1)
    for i in range(n):
        since *= w[STEP, i]
        row = where_below(lane_numbers(), i, row * w[STEP, i], where_below(lane_numbers(), i + 1, splat(1), splat(0)))
        w[SINCE, i], w[DECAY + i], w[SOLVE + i], w[MIX + i] = since, row, row * w[GRAM + i], row * w[SCORES + i]
    w[UNTIL] = row
    return decay_parts(total(w[GATE]))


@jit
def advance(
    w: Rows, keys: Rows, depth: int, n: int, old: Rows, new: Rows, y: Rows, keep: float32, change: float32
) -> None:
    """Take one panel of the state through the chunk. The tile y changes from V to Y, and WRITES gets U."""
    u, spare = w + WRITES, w + SPARE
    contract(spare, keys, old, depth, n)
    for i in range(n):
        x = y[i] - w[SINCE, i] * spare[i]
        for j in range(i):
            x -= w[SOLVE + i, j] * u[j]
        y[i] = x
        x *= w[BETA, i]
        u[i], spare[i] = x, w[UNTIL, i] * x
    for r in range(0, depth, CHUNK):
        decay_and_add_product(new + r, old + r, keep, change, keys + r, spare, n)
