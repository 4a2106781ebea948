"""The scan role: 64 rows of the transposed state, carried in registers from chunk to chunk."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from deltaflux.device.hopper.chunks import CHUNK, chunk_of, store_rows
from deltaflux.device.hopper.compat import barrier
from deltaflux.device.hopper.flags import await_stores
from deltaflux.device.hopper.rings import await_step, slot
from deltaflux.device.hopper.scheduling import varying
from deltaflux.device.pools import next_checkpoint
from deltaflux.ops.delta_rule.hopper.buffers import Buffers
from deltaflux.ops.delta_rule.hopper.ends import Ends, enter, leave, store_checkpoint
from deltaflux.ops.delta_rule.hopper.steps import Saving, forward_step, reverse_step, summary_step
from deltaflux.ops.delta_rule.hopper.walk import Walk, count_turns


class Outputs(NamedTuple):
    """For the rows of a short chunk, which TMA cannot store."""

    o: gl.tensor
    y: gl.tensor
    place: gl.tensor  # Of the piece's first row.
    stride: gl.tensor


@gluon.jit
def _run_head(
    state: gl.tensor,
    buffers: Buffers,
    ends: Ends,
    outputs: Outputs,
    saving: Saving,
    walk: Walk,
    turn: gl.tensor,
    column: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    V_FIRST: gl.constexpr,
    REVERSE: gl.constexpr,
    PART: gl.constexpr,
) -> gl.tensor:
    SUMMARY: gl.constexpr = outputs.o is None
    span, head, chunks = walk.span, walk.head + turn, gl.cdiv(walk.span.length, CHUNK)
    whole, rest, first = span.length // CHUNK, span.length % CHUNK, turn * chunks
    place = outputs.place + whole.to(gl.int64) * CHUNK * outputs.stride + head * V + column
    if ends.stops.states is not None:
        stop = next_checkpoint(ends.stops.wanted, ends.stops.sequence, 0, ends.stops.first)
    for step in range(first, first + chunks):
        if REVERSE:
            tail = (outputs.o + place, outputs.stride, rest, V - column) if not SUMMARY else None
            state = reverse_step(state, buffers, saving, tail, step, chunk_of(step, span.length, True), column, PART)
        elif SUMMARY:
            state = summary_step(state, buffers, step, PART)
        else:
            state = forward_step(state, buffers, saving, span, step, step < first + whole, column, PART)
            if ends.stops.states is not None:  # noqa: SIM102
                if ends.stops.first + (step - first + 1) * CHUNK == stop.token:
                    stop = store_checkpoint(state, ends, stop, head, varying(column, step), K, V, V_FIRST)
    if not REVERSE and not SUMMARY:  # noqa: SIM102
        if rest > 0:
            store_rows(outputs.o + place, outputs.stride, slot(buffers.v[PART], first + whole), rest, V - column)
            if saving is not None:
                store_rows(outputs.y + place, outputs.stride, buffers.staging[PART].index(0), rest, V - column)
            mbarrier.arrive(slot(buffers.done, first + whole))
    if saving is not None:
        await_stores(0)
        barrier()
        mbarrier.arrive(slot(buffers.done, chunks), pred=REVERSE)  # For the last block's flag.
    return state


@gluon.jit
def scan_role(
    buffers: Buffers,
    ends: Ends,
    outputs: Outputs,
    saving: Saving,
    walk: Walk,
    column: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    V_FIRST: gl.constexpr,
    REVERSE: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    """Run the 64 value columns from `column + 64 PART` through a piece."""
    SUMMARY: gl.constexpr = outputs.o is None
    COLUMNS: gl.constexpr = 64 * len(buffers.v)
    IDENTITY: gl.constexpr = (V + COLUMNS - 1) // COLUMNS * COLUMNS if SUMMARY else None  # The map's first column.
    if ends.initial_state is not None:
        await_step(buffers.loaded, gl.where(walk.span.length > 0, 0, -1))  # Its loads would hold up the gates'.
    for turn in range(count_turns(walk)):
        head, first = walk.head + turn, varying(column + 64 * PART, turn)
        state = enter(ends, head, first, buffers.k.shape[2], IDENTITY, K, V, V_FIRST)
        if ends.initial_state is not None and PART == 0:
            mbarrier.arrive(buffers.entered.index(turn))
        state = _run_head(state, buffers, ends, outputs, saving, walk, turn, first, K, V, V_FIRST, REVERSE, PART)
        leave(state, ends, head, varying(first, turn + 1), IDENTITY, K, V, V_FIRST)
