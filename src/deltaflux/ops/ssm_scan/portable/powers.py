"""Weights for the products: the two projections, and the powers M^(2^level) of M = I + delta_t A.

Powers are squared in float64, so each is right to float32's last place however long the sequence. One is stored as
its rounded diagonal and two planes of the rest, which keeps a slow decay exact over many steps.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from deltaflux.ops.ssm_scan import schedule
from deltaflux.ops.ssm_scan.portable.tiles import (
    BLOCK,
    CONTROL_WORDS,
    POWER_TASKS,
    TOP_LEVEL,
    await_tasks,
    finish_task,
    load_rows,
    padded,
    store_planes,
    take_task,
    time_step,
    used_range,
)

_LARGEST_DIAGONAL, _LARGEST_ENTRY = tl.constexpr(schedule.LARGEST_DIAGONAL), tl.constexpr(schedule.LARGEST_ENTRY)


@triton.jit
def _square_at(number: tl.tensor, COLUMNS: tl.constexpr, SIDE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The rows and columns of one of the squares that a matrix is cut into."""
    index = tl.arange(0, SIDE)
    return number // (COLUMNS // SIDE) * SIDE + index, number % (COLUMNS // SIDE) * SIDE + index


@triton.jit
def _load_block(
    x: tl.tensor, strides: tl.tuple, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return load_rows(x + row * strides[0], row < ROWS, column, strides[1], COLUMNS, False).to(tl.float64)


@triton.jit
def _store_power(
    buffers: tl.tuple, level: tl.tensor, number: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """Store a square of a power, and return whether it is too large to use."""
    BLOCKS: tl.constexpr = WIDTH // BLOCK
    PARTS: tl.constexpr = x.shape[0] // BLOCK
    exact, planes, diagonals, used = buffers
    row, column = _square_at(number, WIDTH, x.shape[0])
    place, on_diagonal = row[:, None] * WIDTH + column[None, :], row[:, None] == column[None, :]
    level, rounded = level.to(tl.int64), x.to(tl.float32)
    tl.store(exact + level % 2 * WIDTH * WIDTH + place, x)
    rest = tl.where(on_diagonal, x - rounded, x)
    store_planes(planes + level * 2 * WIDTH * WIDTH + place, WIDTH * WIDTH, rest, PRECISION)
    tl.store(diagonals + level * WIDTH + row[:, None] + 0 * place, rounded, mask=on_diagonal)
    fits = tl.abs(rounded) <= tl.where(on_diagonal, _LARGEST_DIAGONAL, _LARGEST_ENTRY)
    flags = tl.where(fits, (rounded != 0).to(tl.int32), 2)
    flags = tl.max(tl.max(flags.reshape(PARTS, BLOCK, PARTS, BLOCK), 3), 1)
    row, column = _square_at(number, BLOCKS, PARTS)
    tl.store(used + level * BLOCKS * BLOCKS + row[:, None] * BLOCKS + column[None, :], flags)
    return tl.max(flags) == 2


@triton.jit(
    do_not_specialize=[
        *("A", "a_row", "a_column", "first", "first_row", "first_column", "last", "last_row", "last_column"),
        *("step", "delta_t", "reverse", "levels"),
    ]
)
def triton_ssm_weights(
    A: tl.tensor,
    a_row: tl.int64,
    a_column: tl.int64,
    first: tl.tensor,
    first_row: tl.int64,
    first_column: tl.int64,
    last: tl.tensor,
    last_row: tl.int64,
    last_column: tl.int64,
    step: tl.tensor,
    delta_t: tl.float64,
    first_planes: tl.tensor,
    last_planes: tl.tensor,
    exact: tl.tensor,
    planes: tl.tensor,
    diagonals: tl.tensor,
    used: tl.tensor,
    control: tl.tensor,
    reverse: tl.int32,
    levels: tl.int32,
    INPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Level 0 of the powers, and the projections into and out of the state, of which B's takes the time step."""
    D: tl.constexpr = padded(INPUTS)
    N: tl.constexpr = padded(SIZE)
    P: tl.constexpr = padded(OUTPUTS)
    number, dt = tl.program_id(0), time_step(step, delta_t)
    if number == 0:
        word = tl.arange(0, CONTROL_WORDS)
        tl.store(control + word, tl.where(word == TOP_LEVEL, levels, 0))
    if number < N * N // BLOCK**2:
        row, column = _square_at(number, N, BLOCK)
        x = dt * _load_block(A, (a_row, a_column), row, column, SIZE, SIZE)
        x += (row[:, None] == column[None, :]).to(tl.float64)
        _store_power((exact, planes, diagonals, used), number * 0, number, x, N, PRECISION)
    elif number < N * (N + D) // BLOCK**2:
        row, column = _square_at(number - N * N // BLOCK**2, D, BLOCK)
        x = _load_block(first, (first_row, first_column), row, column, SIZE, INPUTS)
        x = tl.where(reverse != 0, x, dt * x)
        store_planes(first_planes + row[:, None] * D + column[None, :], N * D, x, PRECISION)
    else:
        row, column = _square_at(number - N * (N + D) // BLOCK**2, N, BLOCK)
        x = _load_block(last, (last_row, last_column), row, column, OUTPUTS, SIZE)
        x = tl.where(reverse != 0, dt * x, x)
        store_planes(last_planes + row[:, None] * N + column[None, :], P * N, x, PRECISION)


@triton.jit(do_not_specialize=["levels"])
def triton_ssm_powers(
    exact: tl.tensor,
    planes: tl.tensor,
    diagonals: tl.tensor,
    used: tl.tensor,
    control: tl.tensor,
    levels: tl.int32,
    N: tl.constexpr,
    SIDE: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Square `levels` times, a phase each, and lower the top level to below the first power that is too large."""
    BLOCKS: tl.constexpr = N // BLOCK
    TASKS: tl.constexpr = (N // SIDE) ** 2
    if OVERLAP:
        gdc_launch_dependents()
    counters, block = control + POWER_TASKS, tl.arange(0, triton.next_power_of_2(BLOCKS))[None, :]
    task = take_task(counters)
    while task < levels * TASKS:
        level, number = task // TASKS, task % TASKS
        row, column = _square_at(number, N, SIDE)
        await_tasks(counters, task - number)
        if BLOCKS > 2:
            flags = used + level * BLOCKS**2
            i, j = _square_at(number, BLOCKS, SIDE // BLOCK)
            left = tl.load(flags + i[:, None] * BLOCKS + block, mask=block < BLOCKS, other=0)
            right = tl.load(flags + j[:, None] + block * BLOCKS, mask=block < BLOCKS, other=0)
            start, end = used_range(tl.max(left, 0) * tl.max(right, 0) != 0, BLOCKS)
        else:
            start, end = 0, N
        power, square = exact + (level % 2).to(tl.int64) * (N * N), tl.zeros((SIDE, SIDE), tl.float64)
        for first in range(start, end, 1024 // SIDE):
            inner = tl.multiple_of(first, 1024 // SIDE) + tl.arange(0, 1024 // SIDE)
            rows = tl.load(power + row[:, None] * N + inner[None, :])
            square = tl.dot(
                rows, tl.load(power + inner[:, None] * N + column[None, :]), square, "ieee", out_dtype=tl.float64
            )
        if _store_power((exact, planes, diagonals, used), level + 1, number, square, N, PRECISION):
            tl.atomic_min(control + TOP_LEVEL, level, sem="relaxed")
        finish_task(counters)
        task = take_task(counters)
