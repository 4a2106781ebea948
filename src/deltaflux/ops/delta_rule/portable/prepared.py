"""Where the tile kernel leaves its results for the scan, and how both read q and k.

Row i of a chunk's matrices belongs to its token i, and holds the planes of P and then those of T. Where such a row
is as wide as one program's columns of the output, each program's copy waits in those columns and takes no memory.

A chunk's factors are float32: four scalars, and then vectors with an entry for each token.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.planes import count_planes, plane_dtype, to_planes
from deltaflux.device.rows import Head, dense_head, load_tile, store_tile
from deltaflux.ops.delta_rule.portable.config import Config, Formats
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.sequences import count_blocks

# The `decay_parts` of the whole chunk, which for bfloat16 are one, and the units of T and P.
KEEP, CHANGE, INVERSE_UNIT, SCORES_UNIT, _SCALARS = map(tl.constexpr, range(5))
# For S K^T; for S Q^T, or in reverse dO; for the solved tile on its way to the state; and only in reverse, beta.
# If `is_rescaled`, the scales of q's rows and of k's follow.
RECALL, READ, WRITE, BETA = map(tl.constexpr, range(4))


@triton.constexpr_function
def is_rescaled(dtype: tl.dtype, format: str) -> bool:
    """Whether q and k must be scaled to become planes."""
    return format != "bf16" and dtype != tl.float16


@triton.constexpr_function
def count_factors(chunk: int, dtype: tl.dtype, format: str, reverse: bool) -> int:
    return int(_SCALARS.value + (3 + reverse + 2 * is_rescaled(dtype, format)) * chunk)


@triton.jit
def load_planes(
    x: Head,
    scale: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    """A tile of q or k."""
    tile = load_tile(x, token, column, K, TRANSPOSED)
    if is_rescaled(tile.dtype, FORMAT):
        tile = tile * (scale[None, :] if TRANSPOSED else scale[:, None])
    return to_planes(tile, FORMAT)


@triton.jit
def matrix_rows(
    matrices: tl.tensor,
    sizes: tl.tuple,
    span: tl.tuple,
    head: tl.tensor,
    copy: tl.tensor,
    CHUNK: tl.constexpr,
    COPIES: tl.constexpr,
    FORMAT: tl.constexpr,
    INVERSE_FORMAT: tl.constexpr,
) -> Head:
    """Of one copy, whatever the dtype of the tensor that holds it."""
    WIDTH: tl.constexpr = (count_planes(FORMAT) + count_planes(INVERSE_FORMAT)) * CHUNK
    planes = matrices.to(tl.pointer_type(plane_dtype(FORMAT)))
    return dense_head(planes + copy * WIDTH, sizes, span, head, COPIES * WIDTH)


@triton.jit
def _from_plane(rows: Head, token: tl.tensor, PLANE: tl.constexpr) -> Head:
    return Head(rows.first + PLANE * token.shape[0], rows.stride, rows.length)


@triton.jit
def after_scores(rows: Head, token: tl.tensor, FORMAT: tl.constexpr) -> Head:
    return _from_plane(rows, token, count_planes(FORMAT))


@triton.jit
def store_matrices(rows: Head, token: tl.tensor, planes: tl.tuple, COPIES: tl.constexpr) -> None:
    for i in tl.static_range(len(planes)):
        for copy in tl.static_range(COPIES):
            store_tile(_from_plane(rows, token, copy * len(planes) + i), token, token, planes[i], token.shape[0])


@triton.jit
def load_matrix(rows: Head, token: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    planes = ()
    for i in tl.static_range(count_planes(FORMAT)):
        planes += (load_tile(_from_plane(rows, token, i), token, token, token.shape[0]),)
    return planes


@triton.jit
def store_factors(factors: tl.tensor, token: tl.tensor, scalars: tl.tuple, vectors: tl.tuple) -> None:
    for i in tl.static_range(_SCALARS):
        tl.store(factors + i, scalars[i])
    for i in tl.static_range(len(vectors)):
        tl.store(factors + (_SCALARS + i * token.shape[0]) + token, vectors[i])


@triton.jit
def _load_vector(factors: tl.tensor, token: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    return tl.load(factors + (_SCALARS + WHICH * token.shape[0]) + token)


@triton.jit
def load_factor(factors: tl.tensor, token: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    """As a row."""
    return _load_vector(factors, token, WHICH)[None, :]


@triton.jit
def load_scalar(factors: tl.tensor, WHICH: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    return 1.0 if FORMAT == "bf16" else tl.load(factors + WHICH)


@triton.jit
def load_scales(
    factors: tl.tensor, token: tl.tensor, DTYPE: tl.constexpr, FORMAT: tl.constexpr, REVERSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Those that `load_planes` takes for q and for k."""
    if is_rescaled(DTYPE, FORMAT):
        return _load_vector(factors, token, 3 + REVERSE), _load_vector(factors, token, 4 + REVERSE)
    else:
        return 1.0, 1.0


@triton.jit
def saved_rows(
    states: tl.tensor, slot: tl.tensor, heads: tl.tensor, head: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> Head:
    """A state that training saves, as [K, V], which is the order that TF32 products need. Slot -1 has no rows."""
    return Head(states + (slot.to(tl.int64) * heads + head) * (K * V), V, tl.where(slot < 0, 0, K))


class Prepared(NamedTuple):
    matrices: Tensor
    factors: Tensor
    copies: int
    scratch: tuple[Tensor, ...]


def new_prepared(problem: Problem, o: Tensor, config: Config, formats: Formats, reverse: bool) -> Prepared:
    batch, tokens, heads, values = problem.v.shape
    chunks = count_blocks(problem.cu_seqlens, batch, tokens, config.chunk)
    dtype = getattr(tl, str(problem.k.dtype).removeprefix("torch."))
    factors = o.new_empty(chunks, heads, count_factors(config.chunk, dtype, formats[0], reverse), dtype=torch.float32)
    width = sum(map(count_planes, formats)) * config.chunk
    if values % config.values == 0 and 2 * width == config.values * o.element_size():
        return Prepared(o, factors, values // config.values, (factors,))
    matrices = o.new_empty(batch, tokens, heads, width, dtype=torch.float16)
    return Prepared(matrices, factors, 1, (matrices, factors))
