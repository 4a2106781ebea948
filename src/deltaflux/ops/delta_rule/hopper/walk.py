"""The steps of a program: the chunks of its piece, for one head or for a few in turn.

Turns let the other roles start on the next head while the scan role is still moving the states of a short sequence.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from deltaflux.device.hopper.chunks import CHUNK, Span, chunk_of

MOST_TURNS = gl.constexpr(4)


class Walk(NamedTuple):
    span: Span
    turns: gl.tensor  # None for one.
    head: gl.tensor  # The first.
    key_head: gl.tensor
    rank: gl.tensor  # Of that head in its group.
    group: gl.tensor


@gluon.jit
def _quotient(x: gl.tensor, divisor: gl.tensor) -> gl.tensor:
    """x // divisor, if that is below MOST_TURNS. A division takes many more instructions."""
    quotient = x * 0
    for i in gl.static_range(1, MOST_TURNS):
        quotient = gl.where(x >= i * divisor, i, quotient)
    return quotient


@gluon.jit
def count_turns(walk: Walk) -> gl.tensor:
    return 1 if walk.turns is None else walk.turns


@gluon.jit
def count_steps(walk: Walk) -> gl.tensor:
    return gl.cdiv(walk.span.length, CHUNK) * count_turns(walk)


@gluon.jit
def locate(walk: Walk, step: gl.tensor, REVERSE: gl.constexpr) -> gl.tuple:
    """A step's turn and chunk, and whether that chunk is the short one."""
    chunks, turn = gl.cdiv(walk.span.length, CHUNK), step * 0
    if walk.turns is not None:
        turn = _quotient(step, chunks)
    chunk = chunk_of(step - turn * chunks, walk.span.length, REVERSE)
    return turn, chunk, chunk == walk.span.length // CHUNK


@gluon.jit
def key_head_of(walk: Walk, turn: gl.tensor) -> gl.tensor:
    return walk.key_head if walk.turns is None else walk.key_head + _quotient(walk.rank + turn, walk.group)


@gluon.jit
def assign(program: gl.tensor, heads: gl.tensor, singles: gl.tensor, turns: gl.tensor, PARTS: gl.constexpr) -> gl.tuple:
    """A program's unit, first head, part and turns. In the first `singles` units, every head has its own programs."""
    item = program // PARTS
    if turns is not None:
        spare = item - singles * heads
        turns = gl.where(spare < 0, 1, turns)
        item += spare * (turns - 1)
    return item // heads, item % heads, program % PARTS, 1 if turns is None else turns
