"""Tiles of `chunk_fwd_h` on their way between global memory, shared memory and warp-level products.

The kernel is bound by the load and store unit, so every layout here is chosen to take it few cycles.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, mma_v2

from deltaflux.device.hopper.compat import copy_to_shared
from deltaflux.device.hopper.layouts import PANEL
from deltaflux.device.hopper.rings import await_step, make_ring
from deltaflux.device.products import operand, split
from deltaflux.ops.stages.portable.tiles import CHUNK, Chunk, gate_pointers, tile_pointers

_VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_PIECE = gl.constexpr(16)


@gluon.constexpr_function
def swizzled(columns: int, dtype: gl.dtype, vector: int = 0) -> gl.SwizzledSharedLayout:
    """Rows in shared memory, such that `vector` elements, or 16 bytes, from each of several rows fill all banks."""
    banks = 1024 // dtype.primitive_bitwidth
    vector = vector or banks // 8
    return gl.SwizzledSharedLayout(vector, max(1, banks // columns), min(columns, banks) // vector, [1, 0])


@gluon.constexpr_function
def _coalesced(columns: int, dtype: gl.dtype) -> gl.BlockedLayout:
    vector = 128 // dtype.primitive_bitwidth
    return gl.BlockedLayout([1, vector], [32 * vector // columns, columns // vector], [4, 1], [1, 0])


@gluon.constexpr_function
def _operand_layout(index: int, dtype: gl.dtype) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, PANEL.value, 32 // dtype.primitive_bitwidth)


@gluon.constexpr_function
def run_length(columns: int, dtype: gl.dtype) -> int:
    """The columns of a row that four threads cover with one access of up to 16 bytes each."""
    return min(columns, 512 // dtype.primitive_bitwidth)


@gluon.constexpr_function
def memory_layout(rows: int, columns: int, dtype: gl.dtype) -> gl.DistributedLinearLayout:
    """An accumulator's rows, with each thread's columns side by side."""
    run = run_length(columns, dtype)
    registers = [[0, 1 << bit] for bit in range(6) if 1 << bit < run // 4 or run <= 1 << bit < columns]
    registers += [[row, 0] for row in (8, 64) if row < rows]
    lanes = [[0, run // 4], [0, run // 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [rows, columns])


@gluon.jit
def _in_memory_order(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Value columns never mix, so an accumulator's may stand for any: a thread's become neighbours. No data moves."""
    RUN: gl.constexpr = run_length(x.shape[1], dtype)
    x = x.reshape(x.shape[0], x.shape[1] // RUN, RUN // 8, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)
    return gl.convert_layout(x, memory_layout(x.shape[0], x.shape[1], dtype), assert_trivial=True)


@gluon.jit
def as_accumulator(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """A float32 accumulator from a tile in `memory_layout`: the inverse of `_in_memory_order`."""
    RUN: gl.constexpr = run_length(x.shape[1], dtype)
    x = x.reshape(x.shape[0], x.shape[1] // RUN, 4, RUN // 8, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)
    return gl.convert_layout(x.to(gl.float32), PANEL, assert_trivial=True)


@gluon.jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return row[:, None], gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def fetch(
    tile: gl.shared_memory_descriptor,
    x: gl.tensor,
    PITCH: gl.constexpr,
    WIDTH: gl.constexpr,
    chunk: Chunk,
    head: gl.tensor,
    first: gl.tensor,
) -> None:
    """Start to copy a chunk, from column `first` on. What lies outside the sequence or the head becomes zero."""
    row, column = indices(CHUNK, tile.shape[1], _coalesced(tile.shape[1], tile.dtype))
    pointers, inside = tile_pointers(x, PITCH, WIDTH, chunk, head, row, first + column)
    copy_to_shared(tile, pointers, inside)


@gluon.jit
def fetch_gate(
    vector: gl.shared_memory_descriptor,
    G: gl.tensor,
    HEADS: gl.constexpr,
    chunk: Chunk,
    head: gl.tensor,
    first: gl.tensor,
) -> None:
    """Start to copy G from row `first` on, with G_last for the rows past the chunk."""
    row = gl.minimum(first + gl.arange(0, vector.shape[0], _VECTOR), CHUNK - 1)
    copy_to_shared(vector, gate_pointers(G, HEADS, chunk, head, row))


@gluon.jit
def store(
    target: gl.tensor,
    PITCH: gl.constexpr,
    WIDTH: gl.constexpr,
    chunk: Chunk,
    head: gl.tensor,
    first: gl.tensor,
    x: gl.tensor,
    dtype: gl.constexpr,
) -> None:
    """Write an accumulator whose columns are ordered for `dtype`."""
    row, column = indices(x.shape[0], x.shape[1], memory_layout(x.shape[0], x.shape[1], dtype))
    pointers, inside = tile_pointers(target, PITCH, WIDTH, chunk, head, row, first + column)
    gl.store(pointers, _in_memory_order(x, dtype), mask=inside)


@gluon.jit
def left_operand(tile: gl.shared_memory_descriptor, USED: gl.constexpr, PRECISION: gl.constexpr) -> gl.tuple:
    """The first USED columns of a tile, in pieces. A piece is its high and low parts, or itself alone."""
    pieces = ()
    for first in gl.static_range(0, USED, _PIECE):
        x = tile.slice(first, _PIECE, 1).load(_operand_layout(0, tile.dtype))
        pieces += (split(x) if PRECISION == "split" else (x if PRECISION == "bf16" else x.to(gl.float32),),)
    return pieces


class Exchange(NamedTuple):
    """A product's right operand, transposed, and the barrier that says it is there."""

    tile: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor


@gluon.jit
def make_exchange(ROWS: gl.constexpr, COLUMNS: gl.constexpr, PRECISION: gl.constexpr) -> Exchange:
    dtype: gl.constexpr = gl.bfloat16 if PRECISION == "bf16" else gl.float32
    return Exchange(gl.allocate_shared_memory(dtype, [COLUMNS, ROWS], swizzled(ROWS, dtype)), make_ring(1, 1))


@gluon.jit
def _transpose_eights(x: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """Reorder each eight rows as the transpose of a table with ROWS rows."""
    return x.reshape(x.shape[0] // 8, ROWS, 8 // ROWS, x.shape[1]).permute(0, 2, 1, 3).reshape(x.shape)


@gluon.jit
def publish(exchange: Exchange, x: gl.tensor, dtype: gl.constexpr, PRECISION: gl.constexpr) -> None:
    """Beside a widened left operand a thread needs rows 2t and 2t + 1, where ldmatrix gives it t and t + 4."""
    if dtype != exchange.tile.dtype:
        x = _transpose_eights(x, 4)
    exchange.tile.permute((1, 0)).store(operand(x, PRECISION))
    mbarrier.arrive(exchange.ready.index(0))


@gluon.jit
def multiply(left: gl.tuple, exchange: Exchange, step: gl.tensor, dtype: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """`left`, from a tile of `dtype`, times what the other role publishes. Two or three sums run side by side."""
    zero = gl.zeros_like(like)
    first, second, third = zero, zero, zero
    await_step(exchange.ready, step)
    for i in gl.static_range(len(left)):
        piece = exchange.tile.slice(i * _PIECE, _PIECE, 1).permute((1, 0))
        right = piece.load(_operand_layout(1, piece.dtype))
        if dtype != exchange.tile.dtype:
            right = gl.convert_layout(_transpose_eights(right, 2), _operand_layout(1, dtype), assert_trivial=True)
        if len(left[i]) == 2:
            high, low = split(right)
            first, second = mma_v2(left[i][0], high, first, "tf32"), mma_v2(left[i][0], low, second, "tf32")
            third = mma_v2(left[i][1], high, third, "tf32")
        else:
            first, second = mma_v2(left[i][0], right, second, "tf32"), first
    return first + (second + third if len(left[0]) == 2 else second)
