"""Matrix products of operands that are held as a tuple of 16-bit planes, which add up to the operand.

A format is one of:

- "bf16": one plane of bfloat16.
- "bf16x2": two, with 16 significant bits.
- "fp16": one plane of float16. A power of two, the operand's unit, is taken out to bring it into float16's range.
- "fp16x2": two, with 22 significant bits. Three products then have float32's accuracy, at twice the speed of TF32's.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def plane_dtype(format: str) -> tl.dtype:
    return tl.bfloat16 if format.startswith("bf16") else tl.float16


@triton.constexpr_function
def count_planes(format: str) -> int:
    return 2 if format.endswith("x2") else 1


@triton.jit
def unit_and_inverse(largest: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The power of two that leaves `largest` between 2^14 and 2^15, and its reciprocal."""
    bits = (tl.maximum(largest, 2.0**-100).to(tl.int32, bitcast=True) & 0x7F800000) - (14 << 23)
    return bits.to(tl.float32, bitcast=True), (0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit
def to_planes(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """x must be within the format's range."""
    if FORMAT == "bf16x2":
        high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)  # Quicker than a cast and back.
    else:
        high = x.to(plane_dtype(FORMAT))
    parts = (high,) if count_planes(FORMAT) == 1 else (high, x - high.to(tl.float32))
    return [part.to(plane_dtype(FORMAT)) for part in parts]


@triton.jit
def row_units(tiles: tl.tuple, FORMAT: tl.constexpr, AXIS: tl.constexpr = 1) -> tuple[tl.tensor, tl.tensor]:
    """The common `unit_and_inverse` of some float32 tiles of one shape, for each row or with no axis for all."""
    if plane_dtype(FORMAT) == tl.float16:
        largest = tl.abs(tiles[0])
        for i in tl.static_range(1, len(tiles)):
            largest = tl.maximum(largest, tl.abs(tiles[i]))
        return unit_and_inverse(tl.max(largest, AXIS, keep_dims=AXIS is not None))
    else:
        return 1.0, 1.0


@triton.jit
def scaled_planes(tiles: tl.tuple, FORMAT: tl.constexpr, AXIS: tl.constexpr = 1) -> tuple[tl.tuple, tl.tensor]:
    """The planes of each tile, and their `row_units`."""
    unit, inverse = row_units(tiles, FORMAT, AXIS)
    return [to_planes(tile * inverse, FORMAT) for tile in tiles], unit


@triton.jit
def transposed(planes: tl.tuple) -> tl.tuple:
    return [plane.T for plane in planes]


@triton.jit
def add_product(total: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """total + a @ b. Tensor cores truncate as they add, so the small terms go first."""
    if len(a) > 1:
        total = tl.dot(a[1], b[0], total)
    if len(b) > 1:
        total = tl.dot(a[0], b[1], total)
    return tl.dot(a[0], b[0], total)
