"""Where a program's sequence lies, for dense and packed batches."""

import triton
import triton.language as tl


@triton.jit
def offsets_are_valid(start: tl.tensor, end: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    return (start >= 0) & (start <= end) & (end <= tokens)


@triton.jit
def sequence_bounds(
    cu_seqlens: tl.tensor, sequence: tl.tensor, tokens: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The sequence's row of the batch, first token and length.

    Invalid offsets give an empty sequence, so they reach no memory. `runtime.guard` reports them.
    """
    if cu_seqlens is None:
        return sequence, sequence * 0, tokens
    else:
        start, end = tl.load(cu_seqlens + sequence), tl.load(cu_seqlens + sequence + 1)
        valid = offsets_are_valid(start, end, tokens)
        return sequence * 0, tl.where(valid, start, 0).to(tl.int32), tl.where(valid, end - start, 0).to(tl.int32)


@triton.jit
def first_block(
    cu_seqlens: tl.tensor, sequence: tl.tensor, start: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """The number of a sequence's first block of SIZE tokens. `runtime.sequences.count_blocks` bounds all numbers.

    Packed sequences skip up to one number each, and in return need no running sum of their lengths.
    """
    if cu_seqlens is None:
        return sequence * ((tokens + (SIZE - 1)) // SIZE)
    else:
        return start // SIZE + sequence


@triton.jit
def search_offsets(
    cu_seqlens: tl.tensor, limit: tl.tensor, sequences: tl.tensor, SIZE: tl.constexpr, GAP: tl.constexpr
) -> tl.tensor:
    """The last sequence n with cu_seqlens[n] // SIZE + GAP n up to `limit`, or else the first."""
    sequence, remaining = limit * 0, sequences
    while remaining > 1:
        middle = sequence + remaining // 2
        sequence = tl.where(tl.load(cu_seqlens + middle) // SIZE + middle * GAP <= limit, middle, sequence)
        remaining -= remaining // 2
    return sequence


@triton.jit
def locate_block(
    cu_seqlens: tl.tensor, block: tl.tensor, sequences: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block's sequence, that sequence's `sequence_bounds`, and the block's first token counted within it.

    For a skipped number, that token is not below the length.
    """
    if cu_seqlens is None:
        sequence = block // ((tokens + (SIZE - 1)) // SIZE)
    else:
        sequence = search_offsets(cu_seqlens, block, sequences, SIZE, 1)
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
    within = block - first_block(cu_seqlens, sequence, start, tokens, SIZE)
    return sequence, batch, start, length, tl.where(within < 0, length, within * SIZE)
