"""Add up the programs' shares of a parameter's gradient in a fixed order, which atomics would not keep."""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.runtime.launch import Launch

_TILE = 4096


@triton.jit(do_not_specialize=["count"])
def triton_sum_parts(
    parts: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    count: tl.int64,
    D: tl.constexpr,
    W: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = D * W if bias is None else D * (W + 1)
    column, total = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, count, ROWS):
        row = tl.arange(0, ROWS)[:, None].to(tl.int64) + first
        total += tl.load(parts + row * SIZE + column[None, :], mask=(row < count) & (column[None, :] < SIZE), other=0.0)
    result = tl.sum(total, 0)
    tl.store(weight + column % D * W + column // D, result, mask=column < D * W)
    if bias is not None:
        tl.store(bias + column - D * W, result, mask=(column >= D * W) & (column < SIZE))


def plan(parts: Tensor, weight: Tensor, bias: Tensor | None = None) -> Launch:
    """From float32 [count, W, D] to a dense weight [D, W]. With a bias [D], `parts` has one more row, for that."""
    count, rows, channels = parts.shape
    columns = 128 if rows * channels >= 2**14 else 32 if rows * channels >= 2**11 else 8
    return Launch(
        triton_sum_parts,
        programs=-(-rows * channels // columns),
        arguments=(parts, weight, bias, count),
        constants=(channels, rows - (bias is not None), _TILE // columns, columns),
        warps=4,
    )
