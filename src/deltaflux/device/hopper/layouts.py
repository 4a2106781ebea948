"""Register and shared-memory layouts for one warpgroup working on tiles of 64 rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def accumulator(columns: int) -> gl.NVMMADistributedLayout:
    """A wgmma result of 64 rows: each warp holds 16 of them."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


SQUARE = gl.constexpr(accumulator(64))
# Vectors with one entry for each row, or each column, of a SQUARE.
ROWS = gl.constexpr(gl.SliceLayout(1, SQUARE.value))
COLUMNS = gl.constexpr(gl.SliceLayout(0, SQUARE.value))
# A vector of 64 that every warp holds whole, so that scans and reductions need no barrier.
LANES = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))
# Results of warp-level products: a panel of 64 rows, and the same registers as four separate matrices.
PANEL = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
BLOCKS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))

SHARED_TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
# Ordered so that a thread reads its COLUMNS entries four at a time.
SHARED_VECTOR = gl.constexpr(gl.SharedLinearLayout([[1], [8], [2], [4], [16], [32]]))


@gluon.jit
def left_operand(x: gl.tensor, result: gl.constexpr) -> gl.tensor:
    """A 16-bit accumulator as the left factor of a product with layout `result`. No data moves."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, result, 2), assert_trivial=True)


@gluon.jit
def scale_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, x.type.layout)
    return x * gl.convert_layout(factors, layout, assert_trivial=True)[:, None]


@gluon.jit
def upper_triangle(x: gl.tensor) -> gl.tensor:
    """A SQUARE with zeros below its diagonal.

    Bits 1 and 2 of a column come from the lane, and the rest are constants. Comparing the two parts takes two
    registers, where comparing whole columns takes sixteen.
    """
    row, column = gl.arange(0, 64, ROWS)[:, None], gl.arange(0, 64, COLUMNS)[None, :]
    return gl.where(row - (column & 6) <= (column & 57), x, 0.0)
