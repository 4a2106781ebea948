"""Products between tokens and states. Row t + 1 of a sequence's states belongs to token t."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from deltaflux.device.products import product
from deltaflux.ops.ssm_scan.portable.tiles import BLOCK, load_rows, padded, planes_product, time_step


@triton.jit
def _project(
    rows: tl.tensor,
    present: tl.tensor,
    stride: tl.tensor,
    planes: tl.tensor,
    column: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Some columns of the product of rows with a projection's planes."""
    total = tl.zeros((rows.shape[0], column.shape[0]), tl.float32)
    for first in range(0, INPUTS, BLOCK):
        inner = first + tl.arange(0, BLOCK)
        weights = planes + inner[:, None] + column[None, :] * padded(INPUTS)
        x = load_rows(rows, present, inner, stride, INPUTS, ALIGNED)
        total += planes_product(x, tl.load(weights), tl.load(weights + padded(INPUTS) * padded(OUTPUTS)), PRECISION)
    return total


@triton.jit
def _tile(tokens: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A program's rows of the states, their sequences and tokens, and its columns."""
    row = tl.program_id(0) // (WIDTH // COLUMNS) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % (WIDTH // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    return row.to(tl.int64), (row // (tokens + 1)).to(tl.int64), row % (tokens + 1) - 1, column


@triton.jit(
    do_not_specialize=[
        *("x", "x_batch", "x_token", "x_column", "edge", "edge_batch", "edge_column"),
        *("batch", "tokens", "reverse"),
    ]
)
def triton_ssm_project_in(
    x: tl.tensor,
    x_batch: tl.int64,
    x_token: tl.int64,
    x_column: tl.int64,
    edge: tl.tensor,
    edge_batch: tl.int64,
    edge_column: tl.int64,
    planes: tl.tensor,
    states: tl.tensor,
    batch: tl.int32,
    tokens: tl.int32,
    reverse: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write what each token adds to its state. `edge` is added to the row that the scan starts from."""
    row, sequence, token, column = _tile(tokens, padded(OUTPUTS), ROWS, COLUMNS)
    rows, present = x + sequence * x_batch + token * x_token, sequence < batch
    total = _project(rows, present & (token >= 0), x_column, planes, column, INPUTS, OUTPUTS, ALIGNED, PRECISION)
    if edge is not None:
        starts = present & (token + 1 == reverse * tokens)
        if tl.max(starts.to(tl.int32)) != 0:
            total += load_rows(edge + sequence * edge_batch, starts, column, edge_column, OUTPUTS, False)
    tl.store(states + row[:, None] * padded(OUTPUTS) + column[None, :], total, mask=present[:, None])
    # This kernel runs beside the squarings, and must not end before them.
    if OVERLAP and tl.program_id(0) == tl.num_programs(0) - 1:
        gdc_wait()


@triton.jit(do_not_specialize=["batch", "tokens", "reverse"])
def triton_ssm_project_out(
    states: tl.tensor,
    planes: tl.tensor,
    y: tl.tensor,
    edge: tl.tensor,
    batch: tl.int32,
    tokens: tl.int32,
    reverse: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Write each token's output, and copy to `edge` the row that the scan ended on."""
    N: tl.constexpr = padded(INPUTS)
    row, sequence, token, column = _tile(tokens, padded(OUTPUTS), ROWS, COLUMNS)
    present = (sequence < batch) & (token >= 0)
    total = _project(states + row * N, present, 1, planes, column, N, OUTPUTS, True, PRECISION)
    y += (row - sequence - 1)[:, None] * OUTPUTS + column[None, :]
    tl.store(y, total, mask=present[:, None] & (column[None, :] < OUTPUTS))
    if edge is not None:
        element = tl.arange(0, triton.next_power_of_2(N))
        for number in range(tl.program_id(0), batch, tl.num_programs(0)):
            wide = tl.cast(number, tl.int64)
            state = tl.load(states + (wide * (tokens + 1) + (1 - reverse) * tokens) * N + element, mask=element < N)
            tl.store(edge + wide * INPUTS + element, state, mask=element < INPUTS)


@triton.jit
def _direct(
    x: tl.tuple, weights: tl.tuple, tile: tl.tuple, WIDTH: tl.constexpr, ALIGNED: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """x @ weights^T for matrices as they came, each with its two strides."""
    row, present, column, inside = tile
    total = tl.zeros((8, 16, 16), tl.float32)  # Each warp sums a part, which shortens the chain of products.
    for first in range(0, WIDTH, 128):
        inner = first + tl.arange(0, 128)
        left = load_rows(x[0] + row * x[1], present, inner, x[2], WIDTH, ALIGNED).to(tl.float32)
        right = load_rows(weights[0] + column * weights[1], inside, inner, weights[2], WIDTH, ALIGNED).to(tl.float32)
        total += product(left.reshape(16, 8, 16).permute(1, 0, 2), right.reshape(16, 8, 16).permute(1, 2, 0), PRECISION)
    return tl.sum(total, 0)


@triton.jit(
    do_not_specialize=[
        *("x", "x_row", "x_column", "W", "w_row", "w_column", "h", "h_row", "h_column", "A", "a_row", "a_column"),
        *("step", "delta_t", "batch"),
    ]
)
def triton_ssm_token(
    x: tl.tensor,
    x_row: tl.int64,
    x_column: tl.int64,
    W: tl.tensor,
    w_row: tl.int64,
    w_column: tl.int64,
    h: tl.tensor,
    h_row: tl.int64,
    h_column: tl.int64,
    A: tl.tensor,
    a_row: tl.int64,
    a_column: tl.int64,
    step: tl.tensor,
    delta_t: tl.float64,
    out: tl.tensor,
    batch: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ALIGNED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Half of a single token's step: h + delta_t (A h + W x), where h may be None."""
    PARTS: tl.constexpr = (OUTPUTS + 15) // 16
    row = (tl.program_id(0) // PARTS * 16 + tl.arange(0, 16)).to(tl.int64)
    column = tl.program_id(0) % PARTS * 16 + tl.arange(0, 16)
    tile = row, row < batch, column, column < OUTPUTS
    dt = time_step(step, delta_t).to(tl.float32)
    total = _direct((x, x_row, x_column), (W, w_row, w_column), tile, INPUTS, ALIGNED, PRECISION)
    if h is None:
        total *= dt
    else:
        total += _direct((h, h_row, h_column), (A, a_row, a_column), tile, OUTPUTS, ALIGNED, PRECISION)
        total = load_rows(h + row * h_row, tile[1], column, h_column, OUTPUTS, ALIGNED) + dt * total
    tl.store(out + row[:, None] * OUTPUTS + column[None, :], total, mask=tile[1][:, None] & tile[3][None, :])
