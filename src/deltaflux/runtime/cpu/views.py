"""Tensors as kernels see them. The dtype and the strides are run-time values, so one compiled kernel takes them all."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from deltaflux.runtime.cpu.vectors import (
    FLOATS,
    INT32,
    INT64,
    LANES,
    WORDS,
    Rows,
    Value,
    call_llvm,
    jit,
    out_of_line,
    primitive,
    row_address,
    rows,
    splat,
    vector,
    vectors,
)

FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = range(4)
_CODES = {torch.float32: FLOAT32, torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float64: FLOAT64}
_STORED = {FLOAT32: ir.FloatType(), BFLOAT16: ir.IntType(16), FLOAT16: ir.IntType(16), FLOAT64: ir.DoubleType()}


class View(NamedTuple):
    """A matrix for each batch index and head. Strides are in bytes. An absent tensor has the address 0."""

    address: int = 0
    dtype: int = -1
    batch: int = 0
    head: int = 0
    row: int = 0
    column: int = 0


def view(x: Tensor | None, *axes: int | None) -> View:
    """`axes` are the dimensions of x that are the batch, the head, the row and the column. None is a stride of 0."""
    if x is None:
        return View()
    strides = [0 if axis is None else x.stride(axis) * x.element_size() for axis in axes]
    return View(x.data_ptr(), _CODES.get(x.dtype, -1), *strides)


def _words(x: int) -> Value:
    return WORDS([x] * LANES)


def _widen(builder: Any, x: Value, dtype: int) -> Value:
    """16-bit formats are converted with integer operations, which every processor has."""
    if dtype in (FLOAT32, FLOAT64):
        return builder.fptrunc(x, FLOATS)
    bits = builder.zext(x, WORDS)
    if dtype == BFLOAT16:
        return builder.bitcast(builder.shl(bits, _words(16)), FLOATS)
    size, sign = builder.and_(bits, _words(0x7FFF)), builder.shl(builder.and_(bits, _words(0x8000)), _words(16))
    bias = builder.select(builder.icmp_signed("<", size, _words(0x7C00)), _words(112 << 23), _words(224 << 23))
    normal = builder.add(builder.shl(size, _words(13)), bias)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, FLOATS), FLOATS([2.0**-24] * LANES)), WORDS)
    wide = builder.select(builder.icmp_signed("<", size, _words(0x400)), subnormal, normal)
    return builder.bitcast(builder.or_(wide, sign), FLOATS)


def _drop_bits(builder: Any, bits: Value, count: int) -> Value:
    """Shift right, rounding to the nearest and then to even."""
    odd = builder.and_(builder.lshr(bits, _words(count)), _words(1))
    return builder.lshr(builder.add(builder.add(bits, odd), _words(2 ** (count - 1) - 1)), _words(count))


def _narrow(builder: Any, x: Value, dtype: int) -> Value:
    stored = ir.VectorType(_STORED[dtype], LANES)
    if dtype in (FLOAT32, FLOAT64):
        return builder.fpext(x, stored)
    bits = builder.bitcast(x, WORDS)
    if dtype == BFLOAT16:
        narrow = _drop_bits(builder, bits, 16)
    else:
        size = builder.and_(bits, _words(0x7FFFFFFF))
        normal = _drop_bits(builder, builder.sub(size, _words(112 << 23)), 13)
        normal = builder.select(builder.icmp_signed("<", normal, _words(0x7C00)), normal, _words(0x7C00))
        # The last place of 0.5 is worth 2^-24, like that of a subnormal float16.
        subnormal = builder.bitcast(builder.fadd(builder.bitcast(size, FLOATS), FLOATS([0.5] * LANES)), WORDS)
        narrow = builder.select(builder.icmp_signed("<", size, _words(113 << 23)), subnormal, normal)
        narrow = builder.or_(narrow, builder.and_(builder.lshr(bits, _words(16)), _words(0x8000)))
    return builder.trunc(builder.select(builder.fcmp_unordered("uno", x, x), _words(0x7FFF), narrow), stored)


def _each_dtype(builder: Any, dtype: Value) -> Iterator[tuple[int, Any]]:
    """Emit the body of a loop over this once for each dtype, as the cases of a switch."""
    after = builder.append_basic_block()
    switch = builder.switch(dtype, after)
    for code, element in _STORED.items():
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(INT64(code), builder.block)
        yield code, ir.VectorType(element, LANES)
        builder.branch(after)
    builder.position_at_end(after)


def _opaque(builder: Any, x: Value) -> Value:
    """Hide an address from LLVM, which would otherwise keep one for each lane up to date in the dense loop too."""
    return builder.asm(ir.FunctionType(INT64, [INT64]), "", "=r,0", [x], side_effect=True)


def _move(builder: Any, buffer: Value, address: Value, stride: Value, count: Value, storing: bool) -> None:
    """Move up to 16 elements between a vector on the stack and memory: whole if they are dense, or one by one."""
    stored = buffer.allocated_type
    size = {"i16": 2, "float": 4, "double": 8}[str(stored.element)]

    def copy(near: Value, far: Value) -> None:
        far = builder.inttoptr(far, near.type)
        builder.store(builder.load(near if storing else far, align=size), far if storing else near, align=size)

    whole = builder.icmp_signed(">=", count, INT64(LANES))
    with builder.if_else(builder.and_(whole, builder.icmp_signed("==", stride, INT64(size))), True) as (dense, sparse):
        with dense:
            copy(buffer, address)
        with sparse:
            address, stride = _opaque(builder, address), _opaque(builder, stride)
            lanes = cgutils.alloca_once(builder, stored)  # Indexing `buffer` would keep it out of registers.
            builder.store(builder.load(buffer) if storing else stored(None), lanes)
            with cgutils.for_range(builder, builder.select(whole, INT64(LANES), count)) as loop:
                lane = builder.gep(builder.bitcast(lanes, stored.element.as_pointer()), [loop.index])
                copy(lane, builder.add(address, builder.mul(loop.index, stride)))
            builder.store(builder.load(lanes), buffer)


@primitive(vector, *[types.int64] * 4)
def read(builder: Any, address: Value, dtype: Value, stride: Value, count: Value) -> Value:
    """Up to 16 of `count` elements that lie `stride` bytes apart, and then zeros. An absent tensor gives zeros."""
    result = cgutils.alloca_once_value(builder, FLOATS(None))
    for code, stored in _each_dtype(builder, dtype):
        buffer = cgutils.alloca_once(builder, stored)
        _move(builder, buffer, address, stride, count, storing=False)
        builder.store(_widen(builder, builder.load(buffer), code), result)
    return builder.load(result)


@primitive(types.none, *[types.int64] * 4, vector)
def write(builder: Any, address: Value, dtype: Value, stride: Value, count: Value, x: Value) -> None:
    """The reverse of `read`, rounding as PyTorch does. An absent tensor takes nothing."""
    for code, _ in _each_dtype(builder, dtype):
        _move(builder, cgutils.alloca_once_value(builder, _narrow(builder, x, code)), address, stride, count, True)


@primitive(types.int64, types.int64, types.int64)
def integer_at(builder: Any, address: Value, index: Value) -> Value:
    """An element of a dense int64 table."""
    return builder.load(builder.gep(builder.inttoptr(address, INT64.as_pointer()), [index]))


def emit_prefetch(builder: Any, address: Value) -> None:
    """Start to fetch a line into the second-level cache. Any address is safe."""
    pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(2), INT32(1))


prefetch = primitive(types.none, types.int64)(emit_prefetch)


@jit
def locate(x: View, batch: int, head: int, row: int, column: int) -> int:
    return x.address + batch * x.batch + head * x.head + row * x.row + column * x.column


def _matrix_mover(storing: bool) -> Any:
    """The loops are inside the choice of the dtype."""

    @primitive(types.none, types.UniTuple(types.int64, 8), rows)
    def emit(builder: Any, numbers: Value, near: Value) -> None:
        address, dtype, pitch, stride, height, width, row_step, column_step = cgutils.unpack_tuple(builder, numbers)
        columns = builder.ashr(builder.add(width, INT64(LANES - 1)), INT64(4))
        for code, stored in _each_dtype(builder, dtype):
            buffer = cgutils.alloca_once(builder, stored)
            with cgutils.loop_nest(builder, (height, columns), INT64) as (r, c):
                first = builder.mul(c, INT64(LANES))
                far = builder.add(address, builder.add(builder.mul(r, pitch), builder.mul(first, stride)))
                row = row_address(builder, near, builder.add(builder.mul(r, row_step), builder.mul(c, column_step)))
                if storing:
                    builder.store(_narrow(builder, builder.load(row, align=4), code), buffer)
                _move(builder, buffer, far, stride, builder.sub(width, first), storing)
                if not storing:
                    builder.store(_widen(builder, builder.load(buffer), code), row, align=4)

    return emit


_emit_reads, _emit_writes = _matrix_mover(storing=False), _matrix_mover(storing=True)


@jit
def read_strided(numbers: tuple[int, ...], to: Rows) -> None:
    """`read_matrix` of the address, dtype, row and column strides, height, width, row step and column step."""
    out_of_line()
    _, dtype, _, _, height, width, row_step, column_step = numbers
    for r in range(height if dtype < 0 else 0):
        for c in range(vectors(width)):
            to[r * row_step + c * column_step] = splat(0)
    _emit_reads(numbers, to)


@jit
def write_strided(numbers: tuple[int, ...], source: Rows) -> None:
    out_of_line()
    _emit_writes(numbers, source)


@jit
def read_matrix(x: View, address: int, height: int, width: int, to: Rows, row_step: int, column_step: int) -> None:
    """From `address` in x, put columns 16 c to 16 c + 15 of row r in to[r row_step + c column_step]."""
    read_strided((address, x.dtype, x.row, x.column, height, width, row_step, column_step), to)


@jit
def write_matrix(x: View, address: int, height: int, width: int, source: Rows, row_step: int, column_step: int) -> None:
    """The reverse of `read_matrix`."""
    write_strided((address, x.dtype, x.row, x.column, height, width, row_step, column_step), source)
