"""Vectors of 16 float32 lanes for Numba code. LLVM splits each over the machine's registers.

Vectors take + - * / with each other and with numbers. A product and a sum may fuse, but nothing is reordered, so
infinities and NaN behave as in plain arithmetic. `Rows` points at consecutive vectors: `x[i]` is a vector, `x[i, j]`
is one lane of it, and `x + n` points n vectors further. Nothing checks bounds.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

LANES = 16

Vector = Any
Rows = Any
Value = Any  # Of LLVM, in a function that emits code.

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)

OPTIONS = {"error_model": "numpy", "_nrt": False}
"""Compiled code neither raises nor allocates."""
_Function = TypeVar("_Function")


def jit(function: _Function) -> _Function:
    """Let kernels call a function."""
    register_jitable(no_cfunc_wrapper=True, **OPTIONS)(function)
    return function


def machine() -> tuple[str, str, str]:
    """The target triple, processor and features that Numba compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()  # type: ignore[no-any-return]


@jit
def vectors(count: int) -> int:
    """The vectors that hold this many values."""
    return (count + LANES - 1) // LANES


class _VectorType(types.Type):  # type: ignore[misc]
    pass


class _RowsType(types.Type):  # type: ignore[misc]
    pass


vector, rows = _VectorType("deltaflux.Vector"), _RowsType("deltaflux.Rows")
register_model(_VectorType)(partial(models.PrimitiveModel, be_type=FLOATS))
register_model(_RowsType)(partial(models.PrimitiveModel, be_type=FLOATS.as_pointer()))


def primitive(result: Any, *arguments: Any) -> Callable[[Callable[..., Value]], Any]:
    """Make a function for Numba code out of one that takes a builder and the arguments, and emits LLVM in place."""

    def define(emit: Callable[..., Value]) -> Any:
        def typed(*_: Any) -> Any:
            return result(*arguments), lambda context, builder, signature, values: emit(builder, *values)

        typed.__signature__, typed.__name__ = inspect.signature(emit), emit.__name__  # type: ignore[attr-defined]
        return intrinsic(typed)

    return define


def call_llvm(builder: Any, name: str, result: Any, *values: Value) -> Value:
    signature = ir.FunctionType(result, [x.type for x in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def shuffle(builder: Any, x: Value, y: Value, lanes: Sequence[int]) -> Value:
    return builder.shuffle_vector(x, y, WORDS(list(lanes)))


def spread(builder: Any, x: Value) -> Value:
    """A scalar in every lane."""
    first = builder.insert_element(ir.VectorType(x.type, LANES)(ir.Undefined), x, INT32(0))
    return shuffle(builder, first, first, [0] * LANES)


def row_address(builder: Any, x: Value, row: Value, lane: Value = None) -> Value:
    address = builder.gep(x, [row], inbounds=True)
    if lane is None:
        return address
    return builder.gep(builder.bitcast(address, FLOAT.as_pointer()), [lane], inbounds=True)


def _arithmetic(instruction: str, context: Any, builder: Any, signature: Any, values: Sequence[Value]) -> Value:
    x, y = (
        value if kind == vector else spread(builder, context.cast(builder, value, kind, types.float32))
        for value, kind in zip(values, signature.args, strict=True)
    )
    return getattr(builder, instruction)(x, y, flags=("contract",))


def _arithmetic_type(x: Any, y: Any) -> Any:
    return vector if vector in (x, y) and all(t == vector or isinstance(t, types.Number) for t in (x, y)) else None


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        type_callable(_operator)(lambda context: _arithmetic_type)
        for _kinds in ((vector, vector), (vector, types.Number), (types.Number, vector)):
            lower_builtin(_operator, *_kinds)(partial(_arithmetic, _instruction))


def _element_type(x: Any, index: Any) -> Any:
    return None if x != rows else vector if isinstance(index, types.Integer) else types.float32


type_callable(operator.add)(lambda context: lambda x, count: rows if x == rows else None)
type_callable(operator.getitem)(lambda context: _element_type)
type_callable(operator.setitem)(lambda context: lambda x, index, value: types.none if x == rows else None)


@lower_builtin(operator.add, rows, types.Integer)
def _element_address(context: Any, builder: Any, signature: Any, values: Sequence[Value]) -> Value:
    index = values[1]
    return row_address(builder, values[0], *([index] if index.type == INT64 else cgutils.unpack_tuple(builder, index)))


@lower_builtin(operator.getitem, rows, types.Any)
def _load(context: Any, builder: Any, signature: Any, values: Sequence[Value]) -> Value:
    return builder.load(_element_address(context, builder, signature, values), align=4)


@lower_builtin(operator.setitem, rows, types.Any, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Sequence[Value]) -> None:
    value = context.cast(builder, values[2], signature.args[2], _element_type(*signature.args[:2]))
    builder.store(value, _element_address(context, builder, signature, values), align=4)


@primitive(types.none)
def out_of_line(builder: Any) -> None:
    """Keep LLVM from inlining the calling function and from unrolling its loops, which would slow compiling."""
    builder.function.attributes.add("noinline")
    builder.function.attributes.add("optsize")


@primitive(rows, types.int64)
def rows_at(builder: Any, address: Value) -> Value:
    return builder.inttoptr(address, FLOATS.as_pointer())


@primitive(types.int64, rows)
def address_of(builder: Any, x: Value) -> Value:
    return builder.ptrtoint(x, INT64)


@primitive(vector, types.float32)
def splat(builder: Any, x: Value) -> Value:
    return spread(builder, x)


@primitive(vector)
def lane_numbers(builder: Any) -> Value:
    return FLOATS([float(lane) for lane in range(LANES)])


@primitive(types.float32, vector)
def total(builder: Any, x: Value) -> Value:
    """The sum of the lanes, as a tree."""
    for distance in (8, 4, 2, 1):
        x = builder.fadd(x, shuffle(builder, x, x, [lane ^ distance for lane in range(LANES)]))
    return builder.extract_element(x, INT32(0))


@primitive(vector, vector, types.float32, vector, vector)
def where_below(builder: Any, x: Value, limit: Value, then: Value, otherwise: Value) -> Value:
    """`then` in the lanes where x < limit, which NaN is not."""
    return builder.select(builder.fcmp_ordered("<", x, spread(builder, limit)), then, otherwise)


@primitive(vector, vector)
def sqrt(builder: Any, x: Value) -> Value:
    return call_llvm(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, x)


def _constant(x: float) -> Value:
    return FLOATS([x] * LANES)


def _multiply_add(builder: Any, x: Value, y: Value, z: Value) -> Value:
    return call_llvm(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, x, y, z)


def _polynomial(builder: Any, x: Value, coefficients: Sequence[float]) -> Value:
    result = _constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = _multiply_add(builder, result, x, _constant(coefficient))
    return result


@primitive(vector, vector)
def exp(builder: Any, x: Value) -> Value:
    """2^n exp(x - n ln 2) for the nearest integer n, to about one unit in the last place."""
    for comparison, limit in (("<", -105.0), (">", 89.0)):  # Beyond these, the result is 0 or infinite anyway.
        x = builder.select(builder.fcmp_ordered(comparison, x, _constant(limit)), _constant(limit), x)
    rounder = _constant(1.5 * 2**23)  # A sum with it has the nearest integer in its low bits.
    rounded = _multiply_add(builder, x, _constant(1 / math.log(2)), rounder)
    for part in (355 / 512, math.log(2) - 355 / 512):  # The first product is exact.
        x = _multiply_add(builder, builder.fsub(rounded, rounder), _constant(-part), x)
    result = _polynomial(builder, x, [1 / math.factorial(power) for power in range(8)])
    n = builder.sub(builder.bitcast(rounded, WORDS), builder.bitcast(rounder, WORDS))
    half = builder.ashr(n, WORDS([1] * LANES))
    for power in (half, builder.sub(n, half)):  # 2^n itself may not fit.
        bits = builder.shl(builder.add(power, WORDS([127] * LANES)), WORDS([23] * LANES))
        result = builder.fmul(result, builder.bitcast(bits, FLOATS))
    return result


@primitive(vector, vector)
def _twice_atanh(builder: Any, x: Value) -> Value:
    """For x up to 1/3."""
    return builder.fmul(x, _polynomial(builder, builder.fmul(x, x), [2 / power for power in range(1, 17, 2)]))


@jit
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


@jit
def softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + t) with t = exp(-|x|), where log(1 + t) = 2 atanh(t / (2 + t))."""
    t = exp(where_below(x, 0, x, 0 - x))
    return where_below(x, 0, splat(0), x) + _twice_atanh(t / (2 + t))
