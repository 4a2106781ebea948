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
