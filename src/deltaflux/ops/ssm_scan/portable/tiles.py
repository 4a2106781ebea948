"""What the scan's kernels share: rows of tensors, weights in two planes, and phases within one launch."""

import triton
import triton.language as tl

from deltaflux.device.products import operand
from deltaflux.ops.ssm_scan import problem

BLOCK = tl.constexpr(32)  # Weights are made, and their zeros skipped, in squares of this size.
padded = triton.constexpr_function(problem.padded)


@triton.jit
def time_step(step: tl.tensor, delta_t: tl.tensor) -> tl.tensor:
    return tl.full((), delta_t, tl.float64) if step is None else tl.load(step).to(tl.float64)


@triton.jit
def load_rows(
    rows: tl.tensor,
    present: tl.tensor,
    column: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    TRANSPOSED: tl.constexpr = False,
) -> tl.tensor:
    """A tile of the rows that start at the given pointers, with zeros outside them."""
    if TRANSPOSED:
        rows, present, column = rows[None, :], present[None, :], column[:, None]
    else:
        rows, present, column = rows[:, None], present[:, None], column[None, :]
    pointers = tl.multiple_of(rows, (16, 16)) + column if ALIGNED else rows + column * stride
    return tl.load(pointers, mask=present & (column < WIDTH), other=0.0)


@triton.jit
def store_planes(high: tl.tensor, PLANE: tl.constexpr, x: tl.tensor, PRECISION: tl.constexpr) -> None:
    """Store float64 weights as the two operands of a split product, so that no product has to split them again."""
    part = operand(x.to(tl.float32), "ieee" if PRECISION == "ieee" else "tf32")
    tl.store(high, part)
    tl.store(high + PLANE, operand((x - part).to(tl.float32), "tf32"))


@triton.jit
def planes_product(x: tl.tensor, high: tl.tensor, low: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """x @ (high + low). Tensor cores truncate as they accumulate, so a long sum adds up these products itself."""
    x_high = operand(x, "tf32" if PRECISION == "split" else PRECISION)
    if PRECISION != "split":
        return tl.dot(x_high, high, input_precision=PRECISION)
    elif x.shape[0] < 64:
        # Latency bounds so small a product, and Triton would chain the three if additions joined them.
        small = tl.dot(x_high - x, high, input_precision="tf32") - tl.dot(x_high, low, input_precision="tf32")
        return tl.dot(x_high, high, input_precision="tf32") - small
    else:
        small = tl.dot(x - x_high, high, tl.dot(x_high, low, input_precision="tf32"), input_precision="tf32")
        return tl.dot(x_high, high, small, input_precision="tf32")


@triton.jit
def used_range(used: tl.tensor, BLOCKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """From flags of blocks, the range of elements outside which all are zero."""
    block = tl.arange(0, used.shape[0])
    return tl.min(tl.where(used, block, BLOCKS)) * BLOCK, tl.max(tl.where(used, block + 1, 0)) * BLOCK


# A kernel with phases numbers its tasks through all of them, and counts in two words the tasks taken and those done.
# A task waits only for lower numbers, which running programs hold, so no order of scheduling can deadlock.


@triton.jit
def take_task(counters: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counters, 1, sem="relaxed")


@triton.jit
def await_tasks(counters: tl.tensor, count: tl.tensor) -> None:
    done = tl.atomic_add(counters + 32, 0, sem="acquire")
    while done < count:
        done = tl.atomic_add(counters + 32, 0, sem="acquire")


@triton.jit
def finish_task(counters: tl.tensor) -> None:
    tl.debug_barrier()
    tl.atomic_add(counters + 32, 1, sem="release")


# Places in the int32 tensor `control`. Each word has a cache line of its own.
POWER_TASKS, SWEEP_TASKS, TOP_LEVEL, CONTROL_WORDS = map(tl.constexpr, (0, 64, 128, 256))
