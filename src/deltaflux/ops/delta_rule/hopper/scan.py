"""The scan role: 64 rows of the transposed state, carried in registers from chunk to chunk."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from deltaflux.device.hopper.chunks import CHUNK, Span, chunk_of, store_rows
from deltaflux.device.hopper.compat import barrier
from deltaflux.device.hopper.flags import await_stores
from deltaflux.device.hopper.rings import slot
from deltaflux.device.hopper.scheduling import varying
from deltaflux.device.pools import next_checkpoint
from deltaflux.ops.delta_rule.hopper.buffers import Buffers, solved_slot
from deltaflux.ops.delta_rule.hopper.ends import Ends, enter, leave, store_checkpoint
from deltaflux.ops.delta_rule.hopper.steps import Saving, forward_step, reverse_step, summary_step


class Outputs(NamedTuple):
    """For the rows of a short chunk, which TMA cannot store."""

    o: gl.tensor
    y: gl.tensor
    place: gl.tensor  # Of the head's first row.
    stride: gl.tensor


@gluon.jit
def scan_role(
    buffers: Buffers,
    ends: Ends,
    outputs: Outputs,
    saving: Saving,
    span: Span,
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
    column += 64 * PART
    state = enter(ends, column, buffers.k.shape[2], IDENTITY, K, V, V_FIRST)
    if ends.stops.states is not None:
        stop = next_checkpoint(ends.stops.wanted, ends.stops.sequence, 0, ends.stops.first)

    whole, rest = span.length // CHUNK, span.length % CHUNK
    place = outputs.place + whole.to(gl.int64) * CHUNK * outputs.stride + column
    for step in range(gl.cdiv(span.length, CHUNK)):
        if REVERSE:
            tail = (outputs.o + place, outputs.stride, rest, V - column) if not SUMMARY else None
            state = reverse_step(state, buffers, saving, tail, step, chunk_of(step, span.length, True), column, PART)
        elif SUMMARY:
            state = summary_step(state, buffers, step, PART)
        else:
            state = forward_step(state, buffers, saving, step, column, PART)
            if ends.stops.states is not None:  # noqa: SIM102
                if ends.stops.first + (step + 1) * CHUNK == stop.token:
                    stop = store_checkpoint(state, ends, stop, varying(column, step), K, V, V_FIRST)
    if not REVERSE and not SUMMARY:  # noqa: SIM102
        if rest > 0:
            store_rows(outputs.o + place, outputs.stride, slot(buffers.v[PART], whole), rest, V - column)
            if saving is not None:
                store_rows(outputs.y + place, outputs.stride, solved_slot(buffers, whole, PART), rest, V - column)

    if saving is not None:
        await_stores(0)
        barrier()
        mbarrier.arrive(slot(buffers.done, gl.cdiv(span.length, CHUNK)), pred=REVERSE)  # For the last block's flag.

    leave(state, ends, column, IDENTITY, K, V, V_FIRST)
