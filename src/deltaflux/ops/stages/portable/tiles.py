"""Device functions of the stages: a program's chunk, and its tiles. Tokens are counted through the whole batch."""

from typing import NamedTuple

import triton
import triton.language as tl

from deltaflux.device.gates import LOG2_E
from deltaflux.device.rows import Head
from deltaflux.device.sequences import first_block, locate_block
from deltaflux.ops.stages import problems

CHUNK = tl.constexpr(problems.CHUNK)


class Chunk(NamedTuple):
    token: tl.tensor  # The first one, in 64 bits.
    count: tl.tensor  # Of the tokens left in its sequence. It may exceed the chunk's size, or be below 1.


@triton.jit
def locate_chunk(
    cu_seqlens: tl.tensor, block: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr
) -> Chunk:
    _, batch, start, length, first = locate_block(cu_seqlens, block, sequences, tokens, SIZE)
    return Chunk(batch.to(tl.int64) * tokens + start + first, length - first)


@triton.jit
def chunk_head(x: tl.tensor, PITCH: tl.constexpr, WIDTH: tl.constexpr, chunk: Chunk, head: tl.tensor) -> Head:
    """One head of a [B, T, H, WIDTH] tensor, from the chunk on."""
    return Head(x + (chunk.token * PITCH + head * WIDTH), PITCH, chunk.count)


@triton.jit
def tile_pointers(
    x: tl.tensor,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    chunk: Chunk,
    head: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to, and the mask of, a tile for a kernel that lays `row` and `column` out itself. They broadcast."""
    first = chunk_head(x, PITCH, WIDTH, chunk, head).first
    return first + (row * PITCH + column), (row < chunk.count) & (column < WIDTH)


@triton.jit
def gate_pointers(gate: tl.tensor, HEADS: tl.constexpr, chunk: Chunk, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Rows past the end repeat the last token. So differences of G stay at most 0, and row 63 is always G_last."""
    return gate + (chunk.token * HEADS + head) + tl.minimum(row, chunk.count - 1) * HEADS


@triton.jit
def load_gate(gate: tl.tensor, HEADS: tl.constexpr, chunk: Chunk, head: tl.tensor) -> tl.tensor:
    return tl.load(gate_pointers(gate, HEADS, chunk, head, tl.arange(0, CHUNK))).to(tl.float32)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def spare_entries(
    cu_seqlens: tl.tensor,
    sequence: tl.tensor,
    sequences: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    tokens: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The unused entries of h that a packed sequence clears: those after it, and for the first, those before it.

    Of `count` entries, number i is entry i if it is below `before`, and otherwise entry i + `shift`.
    """
    first = first_block(cu_seqlens, sequence, start, tokens, CHUNK)
    stop = first_block(cu_seqlens, sequence + 1, tl.where(sequence + 1 == sequences, tokens, end), tokens, CHUNK)
    before = tl.where(sequence == 0, first, 0)
    shift = first + (end - start + (CHUNK - 1)) // CHUNK - before
    return stop - shift, before, shift
