"""The inverse of a 64 x 64 unit triangular matrix, in one warpgroup, by warp-level products.

Each warp inverts its 16 x 16 diagonal block by elimination, then fills in its 16 rows by block substitution.
Neither step forms powers of the matrix, which cancel catastrophically when keys are similar.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from deltaflux.device.hopper.layouts import BLOCKS, PANEL, ROWS, SQUARE, THREADS, choose, left_operand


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
def _block_indices(COLUMNS: gl.constexpr) -> gl.tuple:
    row = gl.arange(0, 16, gl.SliceLayout(0, gl.SliceLayout(2, BLOCKS)))[None, :, None]
    return row, gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, BLOCKS)))[None, None, :]


@gluon.jit
def diagonal_blocks(x: gl.tensor) -> gl.tensor:
    """The [4, 16, 16] diagonal blocks of a [64, 64] accumulator, one in each warp."""
    x0, x1, x2, x3 = _split_panels(x)
    warp = _warp_of_row()
    own = choose(warp < 2, choose(warp == 0, x0, x1), choose(warp == 2, x2, x3))
    return gl.convert_layout(own.reshape(4, 16, 16), BLOCKS, assert_trivial=True)


@gluon.jit
def diagonal(blocks: gl.tensor) -> gl.tensor:
    """The 64 diagonal entries of [4, 16, 16] blocks, in the layout ROWS."""
    row, column = _block_indices(16)
    entries = gl.sum(gl.where((row >> 3 == column >> 3) & (row & 7 == column & 7), blocks, -0.0), 2)
    return gl.convert_layout(entries.reshape(64), ROWS, assert_trivial=True)


@gluon.jit
def _zeros(x: gl.tensor) -> gl.tensor:
    """An accumulator for products of x. One of float16 needs no conversion to be the next operand."""
    return gl.zeros_like(x, dtype=gl.float16 if x.dtype == gl.float16 else gl.float32)


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.join(left, right).permute(0, 1, 3, 2).reshape(4, 16, 16), BLOCKS, assert_trivial=True)


@gluon.jit
def _times_stack(a: gl.tensor, stack: gl.tensor) -> gl.tensor:
    """[4, 16, 16] times [4, 16, 8], within each warp."""
    code: gl.constexpr = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
    right = gl.inline_asm_elementwise(code, "=r,r", [stack], stack.dtype, True, 2)
    right = right.reshape(4, 2, 8, 8).permute(0, 1, 3, 2).reshape(4, 16, 8)
    right = gl.convert_layout(right, gl.DotOperandLayout(1, BLOCKS, 2), assert_trivial=True)
    return mma_v2(left_operand(a, BLOCKS), right, _zeros(stack)).to(stack.dtype)


@gluon.jit
def _invert_blocks(n: gl.tensor) -> gl.tensor:
    """(I - n)^-1 for [4, 16, 16] blocks. Only what lies above the diagonal is read.

    The two 8 x 8 blocks on the diagonal are stacked, to share each product, and inverted in place:
    Z <- (Z - J)(I + J), where J is the part of Z that joins pairs of inverted blocks.
    """
    left, right = gl.split(n.reshape(4, 16, 2, 8).permute(0, 1, 3, 2))
    left = gl.convert_layout(left, BLOCKS, assert_trivial=True)
    right, zero = gl.convert_layout(right, BLOCKS, assert_trivial=True), gl.zeros_like(left)
    row, column = _block_indices(8)
    top, level = row >> 3 == 0, (row & 7) ^ column
    identity = gl.where(level == 0, 1.0, zero).to(n.dtype)
    z = choose(row & 7 < column, gl.where(top, left, right), identity)
    for bit in gl.static_range(3):
        kept, step = choose(level >> bit == 1, zero, z), choose(level >> bit == 1, z, identity)
        z = _times_stack(_side_by_side(gl.where(top, kept, zero), gl.where(top, zero, kept)), step)
    first, second = gl.where(top, z, zero), gl.where(top, zero, z)
    corner = _times_stack(_side_by_side(zero, gl.where(top, right, zero)), second)
    corner = _times_stack(_side_by_side(first, zero), gl.where(top, corner, zero))
    return _side_by_side(first, gl.where(top, corner, z))


@gluon.jit
def _times_block(
    x: gl.tensor, blocks: gl.shared_memory_descriptor, ROW: gl.constexpr, COLUMN: gl.constexpr, acc: gl.tensor
) -> gl.tensor:
    """acc + x times the 16 x 16 block (ROW, COLUMN) of a tile that holds bits of x's dtype."""
    block = blocks.slice(16 * ROW, 16, 0).slice(16 * COLUMN, 16, 1).load(gl.DotOperandLayout(1, PANEL, 2))
    return mma_v2(left_operand(x, PANEL), block.to(x.dtype, bitcast=True), acc)


@gluon.jit
def invert_upper(n: gl.tensor, tile: gl.shared_memory_descriptor) -> gl.tuple:
    """(I - n)^-1, multiplying in n's 16-bit dtype and overwriting `tile`. Only n above its diagonal is read.

    Also returns a value for each thread, some of them not finite if anything overflowed: all reaches the last panel.
    """
    dtype: gl.constexpr = n.dtype
    _, n1, n2, n3 = _split_panels(n)
    own = _as_panel(_invert_blocks(diagonal_blocks(n)))
    # The first panel of n has no block above the diagonal, so it carries the inverted blocks D_j.
    tile.store(_join_panels(own, n1, n2, n3).to(tile.dtype, bitcast=True))

    # Panel j of the inverse is (sum over i < j of X_i n_ij) D_j, and D_j itself in warp j.
    warp = _warp_of_row()
    x = (choose(warp == 0, own, gl.zeros_like(own)),)
    for j in gl.static_range(1, 4):
        total = _zeros(own)
        for i in gl.static_range(j):
            total = _times_block(x[i], tile, i, j, total)
        x += (choose(warp == j, own, _times_block(total.to(dtype), tile, j, 0, _zeros(own)).to(dtype)),)
    last = gl.sum(gl.sum(gl.sum(x[-1].to(gl.float32).reshape(4, 2, 8, 2, 4, 2), 5), 3), 1)
    return _join_panels(*x), gl.convert_layout(last.reshape(128), THREADS, assert_trivial=True)
