"""Cut long sequences into pieces that run side by side.

Count tokens through the whole batch. Cut c lies at token c x spacing, moved back to a multiple of STEP tokens from the
start of its sequence, and exists only if that sequence is long. So the host knows how many cuts there can be, and a
program finds its own piece from the offsets alone.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from deltaflux.device.sequences import search_offsets, sequence_bounds

STEP = tl.constexpr(128)


class Cuts(NamedTuple):
    """Those of one sequence."""

    sequence: tl.tensor
    span: tl.tuple  # From `sequence_bounds`.
    first: tl.tensor
    count: tl.tensor
    origin: tl.tensor  # The sequence's first token, counted through the batch.
    spacing: tl.tensor


@triton.jit
def sequence_at(cu_seqlens: tl.tensor, token: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The last sequence that starts at or before a token of the batch, or else the first."""
    return token // tokens if cu_seqlens is None else search_offsets(cu_seqlens, token, sequences, 1, 0)


@triton.jit
def cuts_of(
    cu_seqlens: tl.tensor, sequence: tl.tensor, tokens: tl.tensor, spacing: tl.tensor, longest: tl.tensor
) -> Cuts:
    """Sequences of up to `longest` tokens stay whole."""
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
    origin = batch * tokens + start
    first, end = (origin + (STEP - 1)) // spacing + 1, (origin + length - 1) // spacing + 1
    return Cuts(sequence, (batch, start, length), first, tl.where(length > longest, end - first, 0), origin, spacing)


@triton.jit
def piece_bounds(cuts: Cuts, piece: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its first token and its end, within the sequence. Piece p lies between cuts first + p - 1 and first + p."""
    end = ((cuts.first + piece) * cuts.spacing - cuts.origin) // STEP * STEP
    return tl.where(piece > 0, end - cuts.spacing, 0), tl.where(piece < cuts.count, end, cuts.span[2])
