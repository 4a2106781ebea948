"""The inverse of a chunk's triangular matrix, within one warp."""

import triton
import triton.language as tl

from deltaflux.device.products import split


@triton.jit
def _parts(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tuple:
    """x as operands. A NaN that TF32 loses here also reaches the scan through P."""
    return (x,) if PRECISION == "ieee" else split(x) if PRECISION == "split" else split(x)[:1]


@triton.jit
def _inner(a: tl.tuple, b: tl.tuple, PRECISION: tl.constexpr) -> tl.tensor:
    """a @ b^T. The order of the sum leaves both operands in the threads that made them."""
    SIZE: tl.constexpr = a[0].shape[0]
    left = [x.reshape(x.shape[0], x.shape[1] // 8, 4, 2).permute(0, 1, 3, 2).reshape(x.shape) for x in a]
    right = [x.reshape(x.shape[0], x.shape[1] // 8, 4, 2).permute(1, 3, 2, 0).reshape(x.shape) for x in b]
    total = tl.zeros([SIZE, SIZE], tl.float32)
    if PRECISION == "split":
        total = tl.dot(left[1], right[0], tl.dot(left[0], right[1], input_precision="tf32"), input_precision="tf32")
    return tl.dot(left[0], right[0], total, input_precision="ieee" if PRECISION == "ieee" else "tf32")


@triton.jit
def _assemble(first: tl.tensor, corner: tl.tensor, second: tl.tensor, LOWER: tl.constexpr) -> tl.tensor:
    below, above = (corner, tl.zeros_like(corner)) if LOWER else (tl.zeros_like(corner), corner)
    blocks = tl.join(tl.join(first, below), tl.join(above, second))
    return blocks.permute(2, 0, 3, 1).reshape(2 * corner.shape[0], 2 * corner.shape[0])


@triton.jit
def invert_triangle(n: tl.tensor, PRECISION: tl.constexpr, LOWER: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(I - n)^-1 and its transpose, for a strictly triangular n of 16 rows, or that times a power of two.

    Doubling: X <- X + X n_s X, where n_s joins pairs of inverted blocks of size s. It never forms powers of n,
    which cancel catastrophically when keys are similar. PRECISION is as `device.products` names it.
    """
    HALF: tl.constexpr = n.shape[0] // 2
    if HALF < 16:
        level = tl.arange(0, 16)[:, None] ^ tl.arange(0, 16)[None, :]
        x = tl.where(level == 0, 1.0, tl.where(level == 1, n, 0.0))
        flipped = _inner(_parts(tl.where(level == 0, 1.0, 0.0), PRECISION), _parts(x, PRECISION), PRECISION)
        links = _parts(n, PRECISION)
        for bit in tl.static_range(1, 4):
            joins, known = [tl.where(level >> bit == 1, part, 0.0) for part in links], _parts(x, PRECISION)
            step = _parts(_inner(_parts(flipped, PRECISION), joins, PRECISION), PRECISION)
            x, flipped = x + _inner(known, step, PRECISION), flipped + _inner(step, known, PRECISION)
        return x, flipped
    else:
        left, right = tl.split(n.reshape(2, HALF, 2, HALF).permute(1, 3, 0, 2))
        first, below = tl.split(left)
        above, second = tl.split(right)
        first, second = invert_triangle(first, PRECISION, LOWER), invert_triangle(second, PRECISION, LOWER)
        outer, link, inner = (second[0], below, first[1]) if LOWER else (first[0], above, second[1])
        step = _parts(_inner(_parts(inner, PRECISION), _parts(link, PRECISION), PRECISION), PRECISION)
        outer = _parts(outer, PRECISION)
        x = _assemble(first[0], _inner(outer, step, PRECISION), second[0], LOWER)
        return x, _assemble(first[1], _inner(step, outer, PRECISION), second[1], not LOWER)
