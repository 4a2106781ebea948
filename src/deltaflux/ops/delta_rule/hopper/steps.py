"""One chunk of the scan role: forward, forward without output, and in reverse. docs/kernels.md has the equations."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from deltaflux.device.hopper.chunks import CHUNK, store_rows
from deltaflux.device.hopper.compat import barrier, tma_store
from deltaflux.device.hopper.flags import await_stores
from deltaflux.device.hopper.layouts import COLUMNS, ROWS, SQUARE, left_operand, rounded, scale_rows, squares_of, widen
from deltaflux.device.hopper.rings import await_step, slot
from deltaflux.device.hopper.scheduling import always, opaque
from deltaflux.ops.delta_rule.hopper.buffers import Buffers, solved_slot


class Saving(NamedTuple):
    """Where training keeps the state at every other chunk."""

    states: tma.tensor_descriptor
    entry: gl.tensor  # The slot of the state that the piece starts from, or -1.
    first: gl.tensor  # The slot that the piece's first token would have.
    head: gl.tensor


@gluon.jit
def _narrow(x: gl.tensor, least: gl.tensor, dtype: gl.constexpr, result: gl.constexpr) -> gl.tuple:
    """x as a 16-bit left operand, and the unit that each of its rows is measured in.

    bfloat16 has float32's range, so its units are 1. For float16 a unit is the power of two that brings the row's
    largest entry, or `least`, to between 2^14 and 2^15.
    """
    unit = gl.full([64], 1.0, gl.float32, ROWS)
    if dtype == gl.float16:
        largest = gl.maximum(gl.convert_layout(gl.max(gl.abs(x), 1), ROWS, assert_trivial=True), least)
        exponent = gl.maximum(largest.to(gl.int32, bitcast=True) >> 23, 27) - 14
        unit = (exponent << 23).to(gl.float32, bitcast=True)
        x = scale_rows(x, _reciprocal(unit))
    return left_operand(rounded(x, dtype), result), unit


@gluon.jit
def _reciprocal(unit: gl.tensor) -> gl.tensor:
    """1 / unit for a power of two, exactly."""
    return ((254 << 23) - unit.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)


@gluon.jit
def _columns(vectors: gl.shared_memory_descriptor, step: gl.tensor) -> gl.tensor:
    return slot(vectors, step).load(COLUMNS)[None, :]


@gluon.jit
def _inverse(buffers: Buffers, step: gl.tensor) -> gl.shared_memory_descriptor:
    """T, once it and P are there."""
    await_step(buffers.inverted, step)
    return slot(buffers.inverse, step)


@gluon.jit
def _save_state(
    state: gl.tensor,
    staging: gl.shared_memory_descriptor,
    saving: Saving,
    step: gl.tensor,
    chunks_before: gl.tensor,
    column: gl.tensor,
    REVERSE: gl.constexpr,
) -> None:
    number = gl.where(step == 0, saving.entry, gl.where(chunks_before % 2 == 0, saving.first + chunks_before // 2, -1))
    if number >= 0:
        if REVERSE:
            await_stores(0)
        tiles = squares_of(state)
        tma.store_wait(0)
        barrier()
        for i in gl.static_range(len(tiles)):
            staging.index(i).store(tiles[i])
        fence_async_shared()
        barrier()
        for i in gl.static_range(len(tiles)):
            tma_store(saving.states, (number, column, saving.head, 64 * i), staging.index(i))


@gluon.jit
def _residual(recalled: gl.tensor, unit: gl.tensor, buffers: Buffers, step: gl.tensor, PART: gl.constexpr) -> gl.tuple:
    """V - S K^T e, as `_narrow` gives it. S K^T may still be on its way."""
    v, recall = slot(buffers.v[PART], step).permute((1, 0)).load(SQUARE), _columns(buffers.vectors.recall, step)
    if not isinstance(recalled, gl.tensor):
        recalled = warpgroup_mma_wait(0, deps=[recalled])
    return _narrow(widen(v) + scale_rows(recalled, unit) * recall, 0.0, buffers.k.dtype, SQUARE)


@gluon.jit
def forward_step(
    state: gl.tensor,
    buffers: Buffers,
    saving: Saving,
    step: gl.tensor,
    column: gl.tensor,
    PART: gl.constexpr,
) -> gl.tensor:
    """Overwrite one chunk of v with its output, and return the next state."""
    dtype: gl.constexpr = buffers.k.dtype
    STATE: gl.constexpr = state.type.layout
    HALF: gl.constexpr = dtype == gl.float16
    zero = gl.zeros([64, CHUNK], gl.float32, SQUARE)
    vectors = buffers.vectors

    # Y = (V - S K^T e) T. With two scan roles, S K^T must leave the registers before S Q^T enters them.
    narrow, state_unit = _narrow(state, 0.0, dtype, SQUARE)
    if saving is not None:
        _save_state(rounded(state, dtype), buffers.staging[PART], saving, step, step, column, False)
    await_step(buffers.ready, step)
    residual, y_unit = left_operand(rounded(zero, dtype), SQUARE), state_unit
    if len(buffers.v) == 1 or always(opaque(step), 0):
        recalled = warpgroup_mma(narrow, slot(buffers.k, step).permute((1, 0)), zero, use_acc=False, is_async=True)
        residual, y_unit = _residual(recalled, state_unit, buffers, step, PART)
    decay = gl.exp2(slot(vectors.total, step).load(ROWS))
    o = warpgroup_mma(narrow, slot(buffers.q, step).permute((1, 0)), zero, use_acc=False, is_async=True)
    inverse = _inverse(buffers, step)
    o, narrow = warpgroup_mma_wait(0, deps=[o, narrow])
    read = _columns(vectors.read, step)
    y = warpgroup_mma(residual, inverse, zero, use_acc=False, is_async=True)
    if saving is not None:
        mbarrier.arrive(slot(buffers.queried[0], step))
    o, state = o * read, scale_rows(state, decay)
    y, residual = warpgroup_mma_wait(0, deps=[y, residual])
    write = _columns(vectors.write, step)
    y = scale_rows(y, y_unit)

    # O = S Q^T e + Y P and S = S e_last + (Y f beta) K. An accumulator takes the unit of the operand added to it,
    # and `least` keeps it finite in that unit.
    least = state_unit * 2.0**-66
    mixed, o_unit = _narrow(y * _columns(vectors.mix, step) if HALF else y, least, dtype, SQUARE)
    o = scale_rows(o, state_unit * _reciprocal(o_unit))
    o = warpgroup_mma(mixed, slot(buffers.scores, step), o, is_async=True)
    update, unit = _narrow(y * write, least * decay, dtype, STATE)
    state = warpgroup_mma(update, slot(buffers.k, step), scale_rows(state, _reciprocal(unit)), is_async=True)
    if saving is not None:
        await_step(buffers.queried[0], step)
        solved_slot(buffers, step, PART).permute((1, 0)).store(rounded(y, dtype))
    o, mixed = warpgroup_mma_wait(1, deps=[o, mixed])
    if HALF:
        o = scale_rows(o, o_unit) * _columns(vectors.output, step)
    slot(buffers.v[PART], step).permute((1, 0)).store(o.to(dtype))
    state, update = warpgroup_mma_wait(0, deps=[state, update])
    mbarrier.arrive(slot(buffers.done, step))
    return scale_rows(state, unit)


@gluon.jit
def summary_step(state: gl.tensor, buffers: Buffers, step: gl.tensor, PART: gl.constexpr) -> gl.tensor:
    """`forward_step` without the output."""
    STATE: gl.constexpr = state.type.layout
    zero = gl.zeros([64, CHUNK], gl.float32, SQUARE)
    keys, recalled = slot(buffers.k, step).permute((1, 0)), zero
    # With two scan roles, there are registers for only half of the state as an operand.
    parts = squares_of(state) if len(buffers.v) == 2 else (state,)
    for i in gl.static_range(len(parts)):
        narrow, state_unit = _narrow(parts[i], 0.0, buffers.k.dtype, SQUARE)
        if i == 0:
            await_step(buffers.ready, step)
        recalled = warpgroup_mma(narrow, keys.slice(64 * i, narrow.shape[1], 0), recalled, use_acc=i > 0)
    residual, y_unit = _residual(recalled, state_unit, buffers, step, PART)
    decay, write = gl.exp2(slot(buffers.vectors.total, step).load(ROWS)), _columns(buffers.vectors.write, step)
    y = warpgroup_mma(residual, _inverse(buffers, step), zero, use_acc=False, is_async=True)
    state = scale_rows(state, decay)
    y, residual = warpgroup_mma_wait(0, deps=[y, residual])
    update, unit = _narrow(scale_rows(y, y_unit) * write, state_unit * 2.0**-66 * decay, buffers.k.dtype, STATE)
    state = warpgroup_mma(update, slot(buffers.k, step), scale_rows(state, _reciprocal(unit)))
    mbarrier.arrive(slot(buffers.done, step))
    return scale_rows(state, unit)


@gluon.jit
def reverse_step(
    state: gl.tensor,
    buffers: Buffers,
    saving: Saving,
    tail: gl.tuple,
    step: gl.tensor,
    chunk: gl.tensor,
    column: gl.tensor,
    PART: gl.constexpr,
) -> gl.tensor:
    """Overwrite one chunk of dO with dV, and return the gradient of the state before it. For bfloat16.

    `tail` has the arguments of `store_rows` for the first step, or is None if dV is not wanted.
    """
    dtype: gl.constexpr = buffers.k.dtype
    STATE: gl.constexpr = state.type.layout
    zero = gl.zeros([64, CHUNK], gl.float32, SQUARE)
    k, tile, vectors = slot(buffers.k, step), slot(buffers.v[PART], step), buffers.vectors
    if saving is not None:
        _save_state(rounded(state, dtype), buffers.staging[PART], saving, step, chunk + 1, column, True)

    # Z = (D K^T f + dO P^T) T^T, while D = D e_last + (dO e) Q.
    narrow = left_operand(rounded(state, dtype), SQUARE)
    await_step(buffers.ready, step)
    recalled = warpgroup_mma(narrow, k.permute((1, 0)), zero, use_acc=False, is_async=True)
    upstream = tile.permute((1, 0)).load(SQUARE)
    inverse = _inverse(buffers, step)
    recalled, narrow = warpgroup_mma_wait(0, deps=[recalled, narrow])
    plain = left_operand(upstream, SQUARE)
    recalled *= _columns(vectors.recall, step)
    source = warpgroup_mma(plain, slot(buffers.scores, step).permute((1, 0)), recalled, is_async=True)
    scaled = left_operand((widen(upstream) * _columns(vectors.read, step)).to(dtype), STATE)
    state = scale_rows(state, gl.exp2(slot(vectors.total, step).load(ROWS)))
    state = warpgroup_mma(scaled, slot(buffers.q, step), state, is_async=True)
    source, plain = warpgroup_mma_wait(1, deps=[source, plain])
    source = left_operand(rounded(source, dtype), SQUARE)
    z = warpgroup_mma(source, inverse.permute((1, 0)), zero, use_acc=False, is_async=True)
    write = _columns(vectors.write, step)
    z, state, source, scaled = warpgroup_mma_wait(0, deps=[z, state, source, scaled])

    # D = D - (Z e beta) K and dV = Z beta.
    update = left_operand((z * write).to(dtype), STATE)
    state = warpgroup_mma(update, k, state, is_async=True)
    if tail is not None:
        tile.permute((1, 0)).store((z * _columns(vectors.output, step)).to(dtype))
    state, update = warpgroup_mma_wait(0, deps=[state, update])
    if tail is not None:  # noqa: SIM102
        if (step == 0) & (tail[2] > 0):
            store_rows(tail[0], tail[1], tile, tail[2], tail[3])
    mbarrier.arrive(slot(buffers.done, step))
    return state
