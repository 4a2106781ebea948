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
THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
# Results of warp-level products: a panel of 64 rows, and the same registers as four separate matrices.
PANEL = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
BLOCKS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1, 1], [1, 16, 8]))

SHARED_TILE = gl.constexpr(gl.NVMMASharedLayout(128, 16))
SHARED_ROW = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Ordered so that a thread reads its COLUMNS entries four at a time.
SHARED_VECTOR = gl.constexpr(gl.SharedLinearLayout([[1], [8], [2], [4], [16], [32]]))


@gluon.jit
def left_operand(x: gl.tensor, result: gl.constexpr) -> gl.tensor:
    """A 16-bit accumulator as the left factor of a product with layout `result`. No data moves."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, result, 2), assert_trivial=True)


@gluon.jit
def squares_of(x: gl.tensor) -> gl.tuple:
    """An accumulator of 64 or 128 columns as one or two SQUAREs. No data moves."""
    if x.shape[1] == 64:
        return (x,)
    else:
        left, right = gl.split(x.reshape(64, 2, 64).permute(0, 2, 1))
        return gl.convert_layout(left, SQUARE, assert_trivial=True), gl.convert_layout(
            right, SQUARE, assert_trivial=True
        )


@gluon.jit
def widen(x: gl.tensor) -> gl.tensor:
    """A 16-bit tile in float32. The compiler's own conversion takes three instructions for two bfloat16 values."""
    if x.dtype == gl.bfloat16:
        code: gl.constexpr = "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xffff0000; }"
        return gl.inline_asm_elementwise(code, "=r,=r,r", [x], gl.float32, True, 2)
    else:
        return x.to(gl.float32)


@gluon.jit
def rounded(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """A float32 tile in 16 bits. The compiler's own conversion sometimes takes the two values of a register apart."""
    code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,r,r", [x], x.to(dtype).dtype, True, 2)


@gluon.jit
def choose(mask: gl.tensor, x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """`where`, which for 16-bit tiles takes one instruction for two entries."""
    if x.dtype == gl.float32:
        return gl.where(mask, x, y)
    else:
        bits = gl.where(mask, -1, 0).to(gl.int16)
        return gl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xca;", "=r,r,r,r", [bits, x, y], x.dtype, True, 2)


@gluon.jit
def scale_rows(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, x.type.layout)
    return x * gl.convert_layout(factors, layout, assert_trivial=True)[:, None]


@gluon.jit
def row_squares(tile: gl.shared_memory_descriptor) -> gl.tensor:
    """Each row's sum of squares. A warp-level product would take fewer instructions, but waits behind every wgmma."""
    rows = widen(tile.load(accumulator(tile.shape[1])))
    return gl.convert_layout(gl.sum(rows * rows, 1), ROWS, assert_trivial=True)


@gluon.jit
def upper_triangle(x: gl.tensor) -> gl.tensor:
    """A 16-bit SQUARE with zeros below its diagonal, whatever was there.

    Bits 1 and 2 of a column come from the lane, and bit 3 of a row from the register. Comparing what depends on the
    thread with what does not takes one register, and one instruction for two entries.
    """
    row, column = gl.arange(0, 64, ROWS)[:, None], gl.arange(0, 64, COLUMNS)[None, :]
    own, fixed = ((row & 55) - (column & 7)).to(gl.float16), ((column & 56) - (row & 8)).to(gl.float16)
    code: gl.constexpr = "{ .reg .b32 mask; set.le.u32.f16x2 mask, $2, $3; and.b32 $0, $1, mask; }"
    return gl.inline_asm_elementwise(code, "=r,r,r,r", [x, own, fixed], x.dtype, True, 2)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def running_sum(x: gl.tensor) -> gl.tensor:
    return gl.associative_scan(x, 0, _add)
