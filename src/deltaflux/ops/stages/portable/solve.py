"""`solve_tril`. A program inverts one chunk of a few heads.

Forward substitution inverts the 16 x 16 blocks on the diagonal, and each level of block recursion doubles their size.
"""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.products import product
from deltaflux.ops.stages.kernel_arguments import VARYING, guarded, packing, padded, rows
from deltaflux.ops.stages.portable.tiles import locate_chunk
from deltaflux.ops.stages.problems import Solve
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import count_blocks

_BASE = tl.constexpr(16)


@triton.jit
def _diagonal_entries(
    x: tl.tensor,
    PITCH: tl.constexpr,
    C: tl.constexpr,
    SIZE: tl.constexpr,
    extent: tl.tuple,
    block: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers into, and the mask of, diagonal blocks of SIZE, counted head after head. `extent` is rows and heads."""
    row += block % (C // SIZE) * SIZE
    return x + (row * PITCH + block * SIZE + column), (row < extent[0]) & (block // (C // SIZE) < extent[1])


@triton.jit
def _substitute(lower: tl.tensor) -> tl.tensor:
    """(I + lower)^-1 for blocks [row, block, column]. Rows come first, so that a thread holds whole columns."""
    row, column = tl.arange(0, _BASE)[:, None, None], tl.arange(0, _BASE)[None, None, :]
    x = tl.where(row == column, 1.0, tl.zeros_like(lower))
    for j in tl.static_range(_BASE - 1):
        factors = tl.sum(tl.where(column == j, lower, -0.0), 2, keep_dims=True)  # Adding -0.0 compiles to nothing.
        x = tl.where(row > j, x - factors * tl.sum(tl.where(row == j, x, -0.0), 0, keep_dims=True), x)
    return tl.where(row >= column, x, 0.0)


@triton.jit
def _corners(
    x: tl.tensor,
    PITCH: tl.constexpr,
    C: tl.constexpr,
    SIZE: tl.constexpr,
    extent: tl.tuple,
    PAIRS: tl.constexpr,
    BELOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to, and the mask of, the blocks below or above each pair of diagonal blocks of SIZE."""
    pair, index = tl.arange(0, PAIRS)[:, None, None], tl.arange(0, SIZE)
    row, column = index[None, :, None] + (SIZE if BELOW else 0), index[None, None, :] + (0 if BELOW else SIZE)
    return _diagonal_entries(x, PITCH, C, 2 * SIZE, extent, pair, row, column)


@triton.jit
def _double(
    x: tl.tensor,
    link: tl.tensor,
    A_inv: tl.tensor,
    extent: tl.tuple,
    HEADS: tl.constexpr,
    C: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Join neighbouring inverses P and Q, with `link` L between them, to [[P, 0], [-Q L P, Q]]. Store what is new."""
    PAIRS: tl.constexpr = link.shape[0]
    SIZE: tl.constexpr = link.shape[1]
    first, second = tl.split(x.reshape(PAIRS, 2, SIZE, SIZE).permute(0, 2, 3, 1))
    below, above = -product(second, product(link, first, PRECISION), PRECISION), tl.zeros_like(link)
    target, inside = _corners(A_inv, HEADS * C, C, SIZE, extent, PAIRS, True)
    tl.store(target, below, mask=inside)
    target, inside = _corners(A_inv, HEADS * C, C, SIZE, extent, PAIRS, False)
    tl.store(target, above, mask=inside)
    joined = tl.join(tl.join(first, below), tl.join(above, second))
    return joined.permute(0, 3, 1, 4, 2).reshape(PAIRS, 2 * SIZE, 2 * SIZE)


@triton.jit(do_not_specialize=VARYING)
def triton_solve(
    A: tl.tensor,
    A_inv: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    PITCH: tl.constexpr,
    HEADS: tl.constexpr,
    C: tl.constexpr,
    MATRICES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (HEADS + MATRICES - 1) // MATRICES
    BLOCKS: tl.constexpr = MATRICES * C // _BASE
    chunk = locate_chunk(cu_seqlens, tl.program_id(0) // PARTS, sequences, tokens, C)
    if chunk.count > 0:
        head = tl.program_id(0) % PARTS * MATRICES
        A += chunk.token * PITCH + head * C
        A_inv += (chunk.token * HEADS + head) * C
        extent = chunk.count, HEADS - head
        row, place = tl.arange(0, _BASE)[:, None], tl.arange(0, BLOCKS * _BASE)[None, :]
        block, column = place // _BASE, place % _BASE
        source, inside = _diagonal_entries(A, PITCH, C, _BASE, extent, block, row, column)
        lower = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        links = ()
        for level in tl.static_range(C // 32):
            source, inside = _corners(A, PITCH, C, _BASE << level, extent, BLOCKS >> (level + 1), True)
            links += (tl.load(source, mask=inside, other=0.0).to(tl.float32),)
        x = _substitute(lower.reshape(_BASE, BLOCKS, _BASE))
        target, inside = _diagonal_entries(A_inv, HEADS * C, C, _BASE, extent, block, row, column)
        tl.store(target, x.reshape(lower.shape), mask=inside)
        x = x.permute(1, 0, 2)
        for level in tl.static_range(C // 32):
            # With similar keys each level multiplies the error before it, so only the last can afford split products.
            x = _double(x, links[level], A_inv, extent, HEADS, C, PRECISION if level == C // 32 - 1 else "ieee")


def plan(problem: Solve, outputs: tuple[Tensor], gpu: Gpu, tf32: bool) -> list[Launch]:
    (A, pitch), (batch, tokens, heads, size) = rows(problem.A), problem.A.shape
    # One warp holds eight blocks without exchanging rows, and four if they are joined, which takes more registers.
    matrices = min(8 if size == 16 else 64 // size, padded(heads, 1))
    launch = Launch(
        triton_solve,
        programs=count_blocks(problem.cu_seqlens, batch, tokens, size) * -(-heads // matrices),
        arguments=(A, *outputs, *packing(problem)),
        constants=(pitch, heads, size, matrices, "ieee" if gpu.amd else "split"),
        warps=1,
    )
    return guarded(launch, problem, *outputs)
