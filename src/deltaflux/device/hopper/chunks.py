"""TMA access to 64-token chunks of a [B, T, H, D] tensor, clipped at the end of a packed sequence.

TMA clips only at the end of a dimension. So tokens get two dimensions with the same stride, `end` and `row`, and
the base moves back 64 tokens: (end, row) is token end - 64 + row, for rows 0 to 63. A chunk of n tokens is the
box that starts at row 64 - n. Its other rows are past the dimension, where loads give zero and stores do nothing.
No address before the tensor is ever touched.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from deltaflux.runtime.launch import with_aligned_rows

CHUNK = gl.constexpr(64)
ALIGNMENT = 8
"""TMA needs strides of 16 bytes, which is this many 16-bit elements."""

_BOX_LAYOUT = gl.NVMMASharedLayout(128, 16, rank=5)


class _Base(NamedTuple):
    """An address that Triton takes for a tensor."""

    tensor: Tensor
    dtype: torch.dtype
    offset: int

    def data_ptr(self) -> int:
        return self.tensor.data_ptr() + self.offset


class ChunkDescriptor(TensorDescriptor):  # type: ignore[misc]
    """Boxes of 64 tokens by `width` columns of one head of a 16-bit tensor."""

    def __init__(self, x: Tensor, width: int) -> None:
        # The base class's checks take longer than the launch, and `with_aligned_rows` ensures what they ask.
        x, batch, token, head = with_aligned_rows(x, ALIGNMENT)
        batches, tokens, heads, columns = x.shape
        self.dtype = x.dtype
        self.base = _Base(x, x.dtype, -64 * token * 2)
        self.shape = [batches, tokens + 1, 64, heads, columns]
        self.strides = [batch, token, token, head, 1]
        self.block_shape = [1, 1, 64, 1, width]
        self.layout = _BOX_LAYOUT


class Span(NamedTuple):
    """The tokens of one sequence."""

    batch: gl.tensor
    start: gl.tensor
    length: gl.tensor


@gluon.jit
def chunk_box(span: Span, chunk: gl.tensor, head: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a chunk in a `ChunkDescriptor`."""
    count = gl.minimum(span.length - chunk * CHUNK, CHUNK)
    return span.batch, span.start + chunk * CHUNK + count, CHUNK - count, head, column
