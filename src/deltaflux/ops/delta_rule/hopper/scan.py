"""The scan role: 64 rows of the transposed state, carried in registers from chunk to chunk."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from deltaflux.device.hopper.chunks import CHUNK, Span, chunk_of, store_rows
from deltaflux.device.hopper.compat import barrier
from deltaflux.device.hopper.flags import await_stores
from deltaflux.device.hopper.layouts import accumulator
from deltaflux.device.hopper.rings import slot
from deltaflux.device.states import bfloat16_parts, state_pointers
from deltaflux.ops.delta_rule.hopper.buffers import Buffers
from deltaflux.ops.delta_rule.hopper.steps import Saving, forward_step, reverse_step, summary_step


class Ends(NamedTuple):
    """Where the state of a piece comes from, and where it goes."""

    initial_state: gl.tensor
    final_state: gl.tensor
    carried: gl.tensor
    maps: gl.tensor
    chain: gl.tensor  # Its number in the first two.
    cut: gl.tensor  # And in the other two.
    opens: gl.tensor  # Whether the scan of the sequence starts with this piece.
    closes: gl.tensor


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
    WIDTH: gl.constexpr = buffers.k.shape[2]
    STATE: gl.constexpr = accumulator(WIDTH)
    SUMMARY: gl.constexpr = outputs.o is None
    COLUMNS: gl.constexpr = 64 * len(buffers.v)
    IDENTITY: gl.constexpr = (V + COLUMNS - 1) // COLUMNS * COLUMNS  # The first column of the map.
    column += 64 * PART
    if REVERSE:
        gdc_launch_dependents()
    value = column + gl.arange(0, 64, gl.SliceLayout(1, STATE))
    key = gl.arange(0, WIDTH, gl.SliceLayout(0, STATE))
    state = gl.zeros([64, WIDTH], gl.float32, STATE)
    if ends.opens:
        if ends.initial_state is not None:
            source, inside = state_pointers(ends.initial_state, ends.chain, value, key, K, V, V_FIRST)
            state = gl.load(source, mask=inside, other=0.0).to(gl.float32)
    elif SUMMARY:
        state = gl.where(value[:, None] - IDENTITY == key[None, :], 1.0, state)
    else:
        gdc_wait()
        carried, present = state_pointers(ends.carried, ends.cut, value, key, K, V, True)
        state = gl.load(carried, mask=present, other=0.0)

    whole, rest = span.length // CHUNK, span.length % CHUNK
    place = outputs.place + whole.to(gl.int64) * CHUNK * outputs.stride + column
    for step in range(gl.cdiv(span.length, CHUNK)):
        if REVERSE:
            tail = (outputs.o + place, outputs.stride, rest, V - column) if not SUMMARY else None
            state = reverse_step(state, buffers, saving, tail, step, chunk_of(step, span.length, True), column, PART)
        elif SUMMARY:
            state = summary_step(state, buffers, step, PART)
        else:
            state = forward_step(state, buffers, saving, span, step, column, PART)
    if not REVERSE and not SUMMARY:  # noqa: SIM102
        if rest > 0:
            store_rows(outputs.o + place, outputs.stride, slot(buffers.v[PART], whole), rest, V - column)
            if saving is not None:
                store_rows(outputs.y + place, outputs.stride, buffers.staging[PART].index(0), rest, V - column)

    if saving is not None:
        await_stores(0)
        barrier()
        mbarrier.arrive(slot(buffers.done, gl.cdiv(span.length, CHUNK)), pred=REVERSE)  # For the last block's flag.

    if SUMMARY:
        target, kept = state_pointers(ends.carried, ends.cut, value, key, K, V, True)
        gl.store(target, state, mask=kept)
        if ends.maps is not None:
            target, kept = state_pointers(ends.maps, 2 * ends.cut, value - IDENTITY, key, K, K, True)
            parts = bfloat16_parts(state)
            for i in gl.static_range(2):
                gl.store(target + i * K * K, parts[i], mask=kept & (value[:, None] >= IDENTITY))
    elif ends.final_state is not None:  # noqa: SIM102
        if ends.closes:
            target, kept = state_pointers(ends.final_state, ends.chain, value, key, K, V, V_FIRST)
            gl.store(target, state.to(target.dtype.element_ty), mask=kept)
