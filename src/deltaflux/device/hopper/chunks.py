"""64-token chunks of a [B, T, H, D] tensor, moved by TMA.

TMA clips a box at the end of the tensor, not at the end of a packed sequence. So a short last chunk is cleared after
it is loaded, and stored with a mask. Descriptors with an overlapping extra dimension would clip it in hardware,
but they claim more memory than the tensor has, and gave illegal addresses on small tensors on an H100.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from deltaflux.device.hopper.compat import reinterpret
from deltaflux.device.hopper.layouts import SHARED_ROW
from deltaflux.runtime.launch import with_aligned_rows

CHUNK = gl.constexpr(64)

_BOX_LAYOUT = gl.NVMMASharedLayout(128, 16, rank=4)


class ChunkDescriptor(TensorDescriptor):  # type: ignore[misc]
    """Boxes of `height` tokens by `width` columns of one head of a 16-bit tensor. D is a multiple of 8."""

    def __init__(self, x: Tensor, width: int, height: int = 64) -> None:
        # The base class's checks take longer than the launch, and `with_aligned_rows` ensures what they ask.
        self.base, *strides = with_aligned_rows(x, 8)
        self.dtype, self.shape, self.strides = x.dtype, list(x.shape), [*strides, 1]
        self.block_shape, self.layout = [1, height, 1, width], _BOX_LAYOUT

    def over(self, x: Tensor | None) -> "ChunkDescriptor":
        """The same descriptor for another tensor with the same layout."""
        other = object.__new__(ChunkDescriptor)
        other.__dict__ = {**self.__dict__, "base": x}
        return other


class Span(NamedTuple):
    """The tokens of one sequence."""

    batch: gl.tensor
    start: gl.tensor
    length: gl.tensor


@gluon.jit
def chunk_of(step: gl.tensor, length: gl.tensor, REVERSE: gl.constexpr) -> gl.tensor:
    return gl.cdiv(length, CHUNK) - 1 - step if REVERSE else step


@gluon.jit
def chunk_box(span: Span, chunk: gl.tensor, head: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a chunk in a `ChunkDescriptor`."""
    return span.batch, span.start + chunk * CHUNK, head, column


@gluon.constexpr_function
def _row_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def clear_rows(tile: gl.shared_memory_descriptor, count: gl.tensor) -> None:
    """Zero all but the first `count` rows. They belong to another sequence, and may hold NaN."""
    LAYOUT: gl.constexpr = _row_layout(gl.num_warps())
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    tile.store(gl.where(row < count, tile.load(LAYOUT), 0.0))


@gluon.jit
def clear_slot(ring: gl.shared_memory_descriptor, step: gl.tensor, band: gl.tensor, ROWS: gl.constexpr) -> None:
    """Zero one band of ROWS rows in a step's tile, with one warp. Swizzling keeps a panel's 64 columns in their row."""
    PANELS: gl.constexpr = ring.shape[2] // 64
    BANDS: gl.constexpr = CHUNK // ROWS
    bands = reinterpret(ring, ring.dtype, [ring.shape[0] * PANELS * BANDS, 64 * ROWS], SHARED_ROW)
    zeros = gl.zeros([64 * ROWS], ring.dtype, gl.BlockedLayout([2 * ROWS], [32], [1], [0]))
    for panel in gl.static_range(PANELS):
        bands.index((step % ring.shape[0] * PANELS + panel) * BANDS + band).store(zeros)


@gluon.jit
def store_rows(
    target: gl.tensor, stride: gl.tensor, tile: gl.shared_memory_descriptor, count: gl.tensor, columns: gl.tensor
) -> None:
    """Write the first `count` rows and `columns` columns of a tile to global memory."""
    LAYOUT: gl.constexpr = _row_layout(gl.num_warps())
    row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(target + row * stride + column, tile.load(LAYOUT), mask=(row < count) & (column < columns))
