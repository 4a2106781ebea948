"""Tiles of one head of a [B, T, H, D] tensor, for Triton kernels."""

from typing import NamedTuple

import triton
import triton.language as tl


class Head(NamedTuple):
    """One head of one sequence."""

    first: tl.tensor  # The pointer to its first token's row.
    stride: tl.tensor
    length: tl.tensor


@triton.jit
def strided_head(x: tl.tensor, strides: tl.tuple, span: tl.tuple, head: tl.tensor, UNIT: tl.constexpr) -> Head:
    """`span` is from `sequence_bounds`. Strides count UNIT elements, which tells the compiler their alignment."""
    batch, start, length = span
    return Head(x + (batch * strides[0] + start * strides[1] + head * strides[2]) * UNIT, strides[1] * UNIT, length)


@triton.jit
def dense_head(x: tl.tensor, sizes: tl.tuple, span: tl.tuple, head: tl.tensor, WIDTH: tl.constexpr) -> Head:
    """`sizes` are T and H."""
    batch, start, length = span
    tokens, heads = sizes
    return Head(x + ((batch.to(tl.int64) * tokens + start) * heads + head) * WIDTH, heads.to(tl.int64) * WIDTH, length)


@triton.jit
def from_token(head: Head, token: tl.tensor) -> Head:
    """The rest of the sequence. In a loop, this moves one pointer and leaves a tile's offsets alone."""
    return Head(head.first + token * head.stride, head.stride, head.length - token)


@triton.jit
def _tile(head: Head, token: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tuple:
    token, column = (token[None, :], column[:, None]) if TRANSPOSED else (token[:, None], column[None, :])
    return head.first + token * head.stride + column, (token < head.length) & (column < WIDTH)


@triton.jit
def load_tile(
    head: Head, token: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr = False
) -> tl.tensor:
    """[token, column] or its transpose, with zeros outside the sequence.

    Load a tile twice if it is needed both ways round, or Triton leaves it unswizzled in shared memory.
    """
    pointers, inside = _tile(head, token, column, WIDTH, TRANSPOSED)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def store_tile(
    head: Head, token: tl.tensor, column: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr = False
) -> None:
    pointers, inside = _tile(head, token, column, WIDTH, TRANSPOSED)
    tl.store(pointers, x.to(pointers.dtype.element_ty), mask=inside)


@triton.jit
def row_squares(head: Head, token: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Each token's sum of squares."""
    squares = tl.zeros([token.shape[0], COLUMNS], tl.float32)
    for first in tl.static_range(0, WIDTH, COLUMNS):
        x = load_tile(head, token, tl.arange(0, COLUMNS) + first, WIDTH).to(tl.float32)
        squares += x * x
    return tl.sum(squares, 1)
