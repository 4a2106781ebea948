"""The gradient of a matrix: a sum over all tokens of outer products, in parts that are then added in a fixed order."""

import triton
import triton.language as tl

from deltaflux.ops.ssm_scan.portable.tiles import BLOCK, load_rows, time_step

TOTAL_BLOCK = tl.constexpr(128)


@triton.jit
def _pieces(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    high = x.to(tl.bfloat16)
    rest = x.to(tl.float32) - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    return high, middle, (rest - middle.to(tl.float32)).to(tl.bfloat16)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """a @ b to 24 bits if `EXACT`, and otherwise 16. Unlike TF32 operands, bfloat16 ones may be transposed."""
    a0, a1, a2 = _pieces(a)
    b0, b1, b2 = _pieces(b)
    small = tl.dot(a1, b0)
    if EXACT:
        small = tl.dot(a2, b0, tl.dot(a1, b1, tl.dot(a0, b2, small)))
    return tl.dot(a0, b0, tl.dot(a0, b1, small))


@triton.jit(
    do_not_specialize=[
        *("a", "a_start", "a_batch", "a_token", "a_column", "b", "b_start", "b_batch", "b_token", "b_column"),
        *("rows", "tokens", "span"),
    ]
)
def triton_ssm_outer(
    a: tl.tensor,
    a_start: tl.int64,
    a_batch: tl.int64,
    a_token: tl.int64,
    a_column: tl.int64,
    b: tl.tensor,
    b_start: tl.int64,
    b_batch: tl.int64,
    b_token: tl.int64,
    b_column: tl.int64,
    parts: tl.tensor,
    rows: tl.int32,
    tokens: tl.int32,
    span: tl.int32,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """parts[i] is the sum of a_t b_t^T over the i-th `span` of all sequences' tokens."""
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    TILES: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS * ACROSS
    part, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    i, j = tile // ACROSS * ROWS + tl.arange(0, ROWS), tile % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(part * span, tl.minimum(part * span + span, rows), BLOCK):
        row = first + tl.arange(0, BLOCK)
        sequence = (row.to(tl.uint32) // tokens.to(tl.uint32)).to(tl.int32)
        token, present = row - sequence * tokens, row < rows
        left = load_rows(
            a + a_start + sequence * a_batch + token * a_token, present, i, a_column, HEIGHT, ALIGNED, True
        )
        right = load_rows(b + b_start + sequence * b_batch + token * b_token, present, j, b_column, WIDTH, ALIGNED)
        total += _product(left, right, EXACT)
    parts += (part.to(tl.int64) * HEIGHT + i[:, None]) * WIDTH + j[None, :]
    tl.store(parts, total, mask=(i[:, None] < HEIGHT) & (j[None, :] < WIDTH))


@triton.jit(do_not_specialize=["count", "step", "delta_t", "W", "w_row", "w_column", "start"])
def triton_ssm_total(
    parts: tl.tensor,
    count: tl.int32,
    gradient: tl.tensor,
    step: tl.tensor,
    delta_t: tl.float64,
    W: tl.tensor,
    w_row: tl.int64,
    w_column: tl.int64,
    shares: tl.tensor,
    start: tl.int32,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Add up the gradient of delta_t W. It gives that of W, and each program's share of that of delta_t."""
    SIZE: tl.constexpr = HEIGHT * WIDTH
    place = tl.program_id(0).to(tl.int64) * TOTAL_BLOCK + tl.arange(0, TOTAL_BLOCK)
    sums = tl.zeros((16, TOTAL_BLOCK), tl.float32)
    for first in range(0, count, 16):
        part = (first + tl.arange(0, 16)).to(tl.int64)[:, None]
        sums += tl.load(parts + part * SIZE + place[None, :], mask=(part < count) & (place[None, :] < SIZE), other=0.0)
    total = tl.sum(sums, 0)
    tl.store(gradient + place, total * time_step(step, delta_t).to(tl.float32), mask=place < SIZE)
    if shares is not None:
        weights = tl.load(W + place // WIDTH * w_row + place % WIDTH * w_column, mask=place < SIZE, other=0.0)
        tl.store(shares + start + tl.program_id(0), tl.sum(total * weights))
