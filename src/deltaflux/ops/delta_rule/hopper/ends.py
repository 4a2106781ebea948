"""Where a scan role finds the state of its piece, and where it leaves that and the checkpoints."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from deltaflux.device.hopper.layouts import accumulator
from deltaflux.device.pools import Checkpoint, next_checkpoint, slot_pointers
from deltaflux.device.states import bfloat16_parts, state_pointers


class Pieces(NamedTuple):
    """What passes between the pieces of a sequence."""

    carried: gl.tensor
    maps: gl.tensor
    source: gl.tensor  # The numbers, in those two, of the cuts that the piece starts from and leads to.
    target: gl.tensor
    opens: gl.tensor  # Whether the scan of the sequence starts with this piece.
    closes: gl.tensor


class Stops(NamedTuple):
    states: gl.tensor  # None without checkpoints.
    stride: gl.tensor
    wanted: gl.tuple  # As `next_checkpoint` takes them.
    sequence: gl.tensor
    first: gl.tensor  # The piece's first token.


class Ends(NamedTuple):
    initial_state: gl.tensor
    final_state: gl.tensor
    stride: gl.tensor  # Between their slots.
    source: gl.tensor
    target: gl.tensor
    head: gl.tensor
    pieces: Pieces
    stops: Stops


@gluon.jit
def _indices(column: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    STATE: gl.constexpr = accumulator(WIDTH)
    return column + gl.arange(0, 64, gl.SliceLayout(1, STATE)), gl.arange(0, WIDTH, gl.SliceLayout(0, STATE))


@gluon.jit
def enter(
    ends: Ends,
    column: gl.tensor,
    WIDTH: gl.constexpr,
    IDENTITY: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    V_FIRST: gl.constexpr,
) -> gl.tensor:
    """64 value columns of the first state. A summary has zeros, and from column IDENTITY on the identity."""
    value, key = _indices(column, WIDTH)
    state = gl.zeros([64, WIDTH], gl.float32, accumulator(WIDTH))
    if IDENTITY is not None:
        state = gl.where(value[:, None] - IDENTITY == key[None, :], 1.0, state)
    elif ends.pieces.opens:
        if ends.initial_state is not None:
            source = slot_pointers(ends.initial_state, ends.stride, ends.source, ends.head, value, key, K, V, V_FIRST)
            state = gl.load(source[0], mask=source[1], other=0.0).to(gl.float32)
    else:
        gdc_wait()
        carried, present = state_pointers(ends.pieces.carried, ends.pieces.source, value, key, K, V, True)
        state = gl.load(carried, mask=present, other=0.0)
    return state


@gluon.jit
def store_checkpoint(
    state: gl.tensor,
    ends: Ends,
    stop: Checkpoint,
    column: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    V_FIRST: gl.constexpr,
) -> Checkpoint:
    """Returns the next one."""
    value, key = _indices(column, state.shape[1])
    target, kept = slot_pointers(ends.stops.states, ends.stops.stride, stop.row, ends.head, value, key, K, V, V_FIRST)
    gl.store(target, state, mask=kept)
    return next_checkpoint(ends.stops.wanted, ends.stops.sequence, stop.cursor, stop.token)


@gluon.jit
def leave(
    state: gl.tensor,
    ends: Ends,
    column: gl.tensor,
    IDENTITY: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    V_FIRST: gl.constexpr,
) -> None:
    """A sequence's closing piece starts only when its opening one has ended, so they may share a slot of a pool."""
    value, key = _indices(column, state.shape[1])
    if IDENTITY is not None or (ends.pieces.opens and not ends.pieces.closes):
        target, kept = state_pointers(ends.pieces.carried, ends.pieces.target, value, key, K, V, True)
        gl.store(target, state, mask=kept)
    if ends.pieces.maps is not None:
        target, kept = state_pointers(ends.pieces.maps, 2 * ends.pieces.target, value - IDENTITY, key, K, K, True)
        parts = bfloat16_parts(state)
        for i in gl.static_range(2):
            gl.store(target + i * K * K, parts[i], mask=kept & (value[:, None] >= IDENTITY))
    if ends.final_state is not None:  # noqa: SIM102
        if ends.pieces.closes:
            final = slot_pointers(ends.final_state, ends.stride, ends.target, ends.head, value, key, K, V, V_FIRST)
            gl.store(final[0], state.to(final[0].dtype.element_ty), mask=final[1])
