"""The scan itself, in place on states [batch, T + 1, N] that start as the inputs' contributions.

Every step is z[p] += M^s z[p - s], with s a power of the radix. Going up, each group of steps is summed into its last
place. The top level is walked in order. Going down, each group is filled in from the finished place before it.
"""

import triton
import triton.language as tl

from deltaflux.ops.ssm_scan.portable.tiles import (
    BLOCK,
    SWEEP_TASKS,
    TOP_LEVEL,
    await_tasks,
    finish_task,
    planes_product,
    take_task,
    used_range,
)


@triton.jit
def _walk(
    rows: tl.tensor,
    jump: tl.tensor,
    left: tl.tensor,
    steps: tl.tensor,
    up: tl.tensor,
    power: tl.tuple,
    waits: tl.tuple,
    N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Take up to `left` steps from each row, with whole states and the power in registers."""
    planes, diagonal, _ = power
    column = tl.arange(0, N)
    planes += column[:, None] + column[None, :] * N
    high, low, diagonal = tl.load(planes), tl.load(planes + N * N), tl.load(diagonal + column)[None, :]
    places, left = rows[:, None] + column[None, :], left[:, None]
    await_tasks(*waits)
    state = tl.load(places, mask=left > 0, other=0.0)
    for step in tl.range(1, steps + 1, num_stages=3):
        place = tl.multiple_of(places + step * jump, (16, 16))
        added = tl.load(place, mask=step <= left, other=0.0)
        state = tl.fma(diagonal, state, added + planes_product(state, high, low, PRECISION))
        if step == steps or not up:
            tl.store(place, state, mask=step <= left)


@triton.jit
def _step(
    rows: tl.tensor,
    jump: tl.tensor,
    present: tl.tensor,
    part: tl.tensor,
    power: tl.tuple,
    waits: tl.tuple,
    N: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Take one step from each row, for some columns. A banded power has few blocks to multiply."""
    BLOCKS: tl.constexpr = N // BLOCK
    planes, diagonal, used = power
    column, block = part * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, triton.next_power_of_2(BLOCKS))
    used += (part * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK))[:, None] * BLOCKS + block[None, :]
    start, end = used_range(tl.max(tl.load(used, mask=block[None, :] < BLOCKS, other=0), 0) != 0, BLOCKS)
    diagonal, rows, present = tl.load(diagonal + column)[None, :], rows[:, None], present[:, None]
    source = rows + column[None, :]
    target = tl.multiple_of(source + jump, (16, 16))
    await_tasks(*waits)
    state, added = tl.load(source, mask=present), tl.load(target, mask=present)
    total = tl.zeros(source.shape, tl.float32)
    for first in range(start, end, BLOCK):
        inner = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        weights = planes + inner[:, None] + column[None, :] * N
        x = tl.load(rows + inner[None, :], mask=present, other=0.0)
        total += planes_product(x, tl.load(weights), tl.load(weights + N * N), PRECISION)
    tl.store(target, tl.fma(diagonal, state, added + total), mask=present)


@triton.jit(do_not_specialize=["batch", "tokens", "reverse"])
def triton_ssm_sweep(
    states: tl.tensor,
    planes: tl.tensor,
    diagonals: tl.tensor,
    used: tl.tensor,
    control: tl.tensor,
    batch: tl.int32,
    tokens: tl.int32,
    reverse: tl.int32,
    N: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The radix is 2^BITS. Above 2, a program holds whole states, and walks the top level in one phase."""
    counters, depth = control + SWEEP_TASKS, tl.load(control + TOP_LEVEL) // BITS
    top = tokens >> depth * BITS
    phases, start, task = 2 * depth + (1 if BITS > 1 else top), 0, take_task(counters)
    for phase in range(phases):
        up, down = phase < depth, phase >= phases - depth
        level = tl.minimum(tl.minimum(phase, phases - 1 - phase), depth) * BITS
        length = tokens >> level
        groups = tl.where(up, length >> BITS, tl.where(down, tl.cdiv(length, 1 << BITS), 1))
        first = tl.where(up, 1, tl.where(down, 0, phase - depth))
        jump = (tl.where(reverse != 0, -1, 1) << level).to(tl.int64) * N
        wide = level.to(tl.int64)
        power = planes + wide * 2 * N * N, diagonals + wide * N, used + wide * (N // BLOCK) * (N // BLOCK)
        end = start + tl.cdiv(batch * groups, ROWS) * (N // COLUMNS)
        while task < end:
            group = (task - start) // (N // COLUMNS) * ROWS + tl.arange(0, ROWS)
            sequence, place = group // groups, first + (group % groups << BITS)
            row = sequence * (tokens + 1) + tl.where(reverse != 0, tokens - (place << level), place << level)
            rows, left = states + row.to(tl.int64) * N, tl.where(sequence < batch, length - place, 0)
            if BITS > 1:
                steps = tl.where(up | down, (1 << BITS) - 1, top)
                _walk(rows, jump, left, steps, up, power, (counters, start), N, PRECISION)
            else:
                part = (task - start) % (N // COLUMNS)
                _step(rows, jump, left > 0, part, power, (counters, start), N, COLUMNS, PRECISION)
            finish_task(counters)
            task = take_task(counters)
        start = end
