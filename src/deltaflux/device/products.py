"""Matrix products at a chosen precision, for Triton kernels.

A precision is one of:

- "bf16": operands rounded to bfloat16.
- "tf32": operands rounded to float16's 11 bits, with float32's range.
- "rounded": the same, for operands that have no more bits than that.
- "split": float32 accuracy, from three TF32 products of the high and low parts of the operands.
- "ieee": the hardware's own float32 products.
"""

import triton
import triton.language as tl


@triton.jit
def operand(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """x as `product` takes it."""
    if PRECISION == "bf16":
        return x.to(tl.bfloat16)
    elif PRECISION == "tf32" and x.dtype == tl.float32:
        # Tensor cores truncate, which biases every product, so round first. A float addition keeps NaN.
        half_place = (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True) * 2.0**-11
        return ((x + half_place).to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """x as a rounded TF32 part and the rest. Rounding by an integer addition can lose a NaN, but the rest keeps it."""
    x = x.to(tl.float32)
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def product(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """a @ b in float32."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        return tl.dot(a, b)
    elif PRECISION == "split":
        a_high, a_low = split(a)
        b_high, b_low = split(b)
        small = tl.dot(a_high, b_low, input_precision="tf32")
        small = tl.dot(a_low, b_high, small, input_precision="tf32")
        return tl.dot(a_high, b_high, small, input_precision="tf32")
    elif PRECISION == "bf16":
        return tl.dot(operand(a, PRECISION), operand(b, PRECISION))
    elif PRECISION == "rounded":
        return tl.dot(operand(a, PRECISION), operand(b, PRECISION), input_precision="tf32")
    else:
        return tl.dot(operand(a, PRECISION), operand(b, PRECISION), input_precision=PRECISION)


@triton.jit
def accumulate(total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b, for a loop. Outside bfloat16 the sum stays out of the tensor cores, so each product is waited for.

    Otherwise, on Hopper, Triton 3.6 lets a product with an operand in registers run into the next iteration.
    """
    return total + product(a, b, PRECISION) if PRECISION == "bf16" else tl.fma(product(a, b, PRECISION), 1.0, total)


@triton.jit
def weighted_sum(weights: tl.tensor, x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`product` for float32 weights. A float16 x stays narrow: each row of weights is scaled into float16's range."""
    if x.dtype == tl.float16 and PRECISION != "split":
        largest = tl.maximum(tl.max(tl.abs(weights), 1, keep_dims=True), 1e-30)
        unit = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True) * 2.0**-14
        return tl.dot((weights * (1.0 / unit)).to(tl.float16), x) * unit
    else:
        return product(weights, x, PRECISION)
