"""Cut long sequences into pieces that run side by side.

Count tokens through the whole batch. A long sequence has a cut for each whole `spacing` of its length, and the cuts
divide it evenly, at multiples of STEP tokens. They take the numbers c = 1, 2, ... for which it holds the token
c x spacing - 1. So the host knows how many cuts there can be, and a program finds its own piece from the offsets alone.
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


@triton.jit
def sequence_of(
    cu_seqlens: tl.tensor, cut: tl.tensor, spacing: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> tl.tensor:
    """The only sequence that can have this cut."""
    token = cut * spacing - 1
    return token // tokens if cu_seqlens is None else search_offsets(cu_seqlens, token, sequences, 1, 0)


@triton.jit
def cuts_of(
    cu_seqlens: tl.tensor, sequence: tl.tensor, tokens: tl.tensor, spacing: tl.tensor, longest: tl.tensor
) -> Cuts:
    """Sequences of up to `longest` tokens stay whole. `spacing` is above STEP, so no piece is empty."""
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
    origin, count = batch * tokens + start, tl.where(length > longest, length // spacing, 0)
    return Cuts(sequence, (batch, start, length), origin // spacing + 1, count, origin)


@triton.jit
def piece_bounds(cuts: Cuts, piece: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its first token and its end, within the sequence. Piece p lies between cuts first + p - 1 and first + p."""
    steps, pieces = (cuts.span[2] + (STEP - 1)) // STEP, cuts.count + 1
    size, spare = steps // pieces, steps % pieces
    first = piece * size + tl.minimum(piece, spare)
    return first * STEP, tl.minimum((first + size + (piece < spare)) * STEP, cuts.span[2])
