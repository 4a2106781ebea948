"""The inverse of a 64 x 64 unit triangular matrix, in one warpgroup, by warp-level products.

Each warp inverts its 16 x 16 diagonal block by doubling, then fills in its 16 rows by block substitution.
Neither step forms powers of the matrix, which cancel catastrophically when keys are similar.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from deltaflux.device.hopper.layouts import BLOCKS, PANEL, ROWS, SQUARE, left_operand


@gluon.jit
def _split_panels(x: gl.tensor) -> gl.tuple:
    """The four [64, 16] column panels of a [64, 64] accumulator. No data moves."""
    even, odd = gl.split(x.reshape(64, 2, 2, 16).permute(0, 3, 1, 2))
    x0, x2 = gl.split(even)
    x1, x3 = gl.split(odd)
    return _as_panel(x0), _as_panel(x1), _as_panel(x2), _as_panel(x3)


@gluon.jit
def _as_panel(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x.reshape(64, 16), PANEL, assert_trivial=True)


@gluon.jit
def _join_panels(x0: gl.tensor, x1: gl.tensor, x2: gl.tensor, x3: gl.tensor) -> gl.tensor:
    joined = gl.join(gl.join(x0, x2), gl.join(x1, x3)).permute(0, 2, 3, 1).reshape(64, 64)
    return gl.convert_layout(joined, SQUARE, assert_trivial=True)


@gluon.jit
def _warp_of_row() -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, PANEL))[:, None] // 16


@gluon.jit
def _block_indices() -> gl.tuple:
    row = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, BLOCKS)))[None, :, None]
    return row, gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(1, BLOCKS)))[None, None, :]


@gluon.jit
def diagonal_blocks(x: gl.tensor) -> gl.tensor:
    """The [4, 16, 16] diagonal blocks of a [64, 64] accumulator, one in each warp."""
    x0, x1, x2, x3 = _split_panels(x)
    warp = _warp_of_row()
    own = gl.where(warp < 2, gl.where(warp == 0, x0, x1), gl.where(warp == 2, x2, x3))
    return gl.convert_layout(own.reshape(4, 16, 16), BLOCKS, assert_trivial=True)


@gluon.jit
def diagonal(blocks: gl.tensor) -> gl.tensor:
    """The 64 diagonal entries of [4, 16, 16] blocks, in the layout ROWS."""
    row, column = _block_indices()
    entries = gl.sum(gl.where((row >> 3 == column >> 3) & (row & 7 == column & 7), blocks, -0.0), 2)
    return gl.convert_layout(entries.reshape(64), ROWS, assert_trivial=True)


@gluon.jit
def _times_transpose(a: gl.tensor, b: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """acc + a b^T within each warp. The registers that hold b are already the right operand b^T."""
    right = gl.convert_layout(gl.permute(b, (0, 2, 1)), gl.DotOperandLayout(1, BLOCKS, 2), assert_trivial=True)
    return mma_v2(left_operand(a, BLOCKS), right, acc)


@gluon.jit
def _invert_blocks(n: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """(I - n)^-1 for [4, 16, 16] blocks: X <- X + X n_s X, where n_s joins pairs of inverted blocks of size s.

    Keeping X^T beside X gives every product the form a b^T, so no value crosses between threads.
    """
    row, column = _block_indices()
    # Bit 3 of a row or column is a constant for each register, so masks that test it apart cost nothing.
    same_half, level = row >> 3 == column >> 3, (row & 7) ^ (column & 7)
    zero = gl.zeros_like(n)
    identity = gl.where(same_half & (level == 0), 1.0, zero)
    x = gl.where(same_half & (level == 1), n, identity)
    xt = _times_transpose(identity.to(dtype), x.to(dtype), zero)
    for bit in gl.static_range(1, 4):
        joins = same_half & (level >> bit == 1) if bit < 3 else row >> 3 < column >> 3
        left = gl.where(same_half, x, 0.0).to(dtype)
        right = _times_transpose(gl.where(same_half, xt, 0.0).to(dtype), gl.where(joins, n, 0.0).to(dtype), zero)
        right = gl.where(same_half if bit < 3 else row >> 3 > column >> 3, right, 0.0).to(dtype)  # (n_s X)^T
        if bit < 3:
            xt = _times_transpose(right, left, xt)
        x = _times_transpose(left, right, x)
    return x


@gluon.jit
def _times_block(
    x: gl.tensor, blocks: gl.shared_memory_descriptor, ROW: gl.constexpr, COLUMN: gl.constexpr, acc: gl.tensor
) -> gl.tensor:
    """acc + x times the 16 x 16 block (ROW, COLUMN) of a tile that holds bits of x's dtype."""
    block = blocks.slice(16 * ROW, 16, 0).slice(16 * COLUMN, 16, 1).load(gl.DotOperandLayout(1, PANEL, 2))
    return mma_v2(left_operand(x, PANEL), block.to(x.dtype, bitcast=True), acc)


@gluon.jit
def invert_upper(n: gl.tensor, tile: gl.shared_memory_descriptor, dtype: gl.constexpr) -> gl.tuple:
    """(I - n)^-1, multiplying in `dtype` and overwriting `tile`. n is zero below its diagonal, which is ignored.

    Also returns a ROWS vector that is not finite if anything overflowed: every value reaches the last panel.
    """
    _, n1, n2, n3 = _split_panels(n.to(dtype))
    own = _as_panel(_invert_blocks(diagonal_blocks(n), dtype))
    # The first panel of n has no block above the diagonal, so it carries the inverted blocks D_j.
    tile.store(_join_panels(own.to(dtype), n1, n2, n3).to(tile.dtype, bitcast=True))

    # Panel j of the inverse is (sum over i < j of X_i n_ij) D_j, and D_j itself in warp j.
    warp, zero = _warp_of_row(), gl.zeros_like(own)
    x0 = gl.where(warp == 0, own, 0.0)
    sum1 = _times_block(x0.to(dtype), tile, 0, 1, zero)
    sum2 = _times_block(x0.to(dtype), tile, 0, 2, zero)
    x1 = gl.where(warp == 1, own, _times_block(sum1.to(dtype), tile, 1, 0, zero))
    sum2 = _times_block(x1.to(dtype), tile, 1, 2, sum2)
    sum3 = _times_block(x1.to(dtype), tile, 1, 3, _times_block(x0.to(dtype), tile, 0, 3, zero))
    x2 = gl.where(warp == 2, own, _times_block(sum2.to(dtype), tile, 2, 0, zero))
    sum3 = _times_block(x2.to(dtype), tile, 2, 3, sum3)
    x3 = gl.where(warp == 3, own, _times_block(sum3.to(dtype), tile, 3, 0, zero))
    return _join_panels(x0, x1, x2, x3), gl.convert_layout(gl.sum(x3, 1), ROWS, assert_trivial=True)
