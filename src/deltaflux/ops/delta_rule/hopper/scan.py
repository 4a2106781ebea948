"""The scan role: 64 rows of the transposed state, carried in registers from chunk to chunk."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from deltaflux.device.hopper.chunks import CHUNK, store_rows
from deltaflux.device.hopper.layouts import COLUMNS, ROWS, SQUARE, accumulator, left_operand, scale_rows
from deltaflux.device.hopper.rings import await_step, slot
from deltaflux.device.states import state_pointers
from deltaflux.ops.delta_rule.hopper.buffers import Buffers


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
    return left_operand(x.to(dtype), result), unit


@gluon.jit
def _reciprocal(unit: gl.tensor) -> gl.tensor:
    """1 / unit for a power of two, exactly."""
    return ((254 << 23) - unit.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)


@gluon.jit
def _columns(vectors: gl.shared_memory_descriptor, chunk: gl.tensor) -> gl.tensor:
    return slot(vectors, chunk).load(COLUMNS)[None, :]


@gluon.jit
def _step(state: gl.tensor, buffers: Buffers, chunk: gl.tensor, PART: gl.constexpr) -> gl.tensor:
    """Overwrite one chunk of v with its output, and return the next state."""
    dtype: gl.constexpr = buffers.k.dtype
    STATE: gl.constexpr = state.type.layout
    HALF: gl.constexpr = dtype == gl.float16
    zero = gl.zeros([64, CHUNK], gl.float32, SQUARE)
    q, k = slot(buffers.q, chunk), slot(buffers.k, chunk)
    vectors = buffers.vectors
    tile = slot(buffers.v[PART], chunk).permute((1, 0))

    # Y = (V - S K^T e) T. S Q^T follows S K^T, as both at once would not fit the registers of two scan roles.
    await_step(buffers.ready, chunk)
    narrow, state_unit = _narrow(state, 0.0, dtype, SQUARE)
    recalled = scale_rows(warpgroup_mma(narrow, k.permute((1, 0)), zero, use_acc=False), state_unit)
    v = tile.load(SQUARE).to(gl.float32)
    residual, y_unit = _narrow(v + recalled * _columns(vectors.recall, chunk), 0.0, dtype, SQUARE)
    decay = gl.exp2(slot(vectors.total, chunk).load(ROWS))
    o = warpgroup_mma(narrow, q.permute((1, 0)), zero, use_acc=False)
    read = _columns(vectors.read, chunk)
    y = warpgroup_mma(residual, slot(buffers.inverse, chunk), zero, use_acc=False, is_async=True)
    o, state = o * read, scale_rows(state, decay)
    y, residual = warpgroup_mma_wait(0, deps=[y, residual])
    y = scale_rows(y, y_unit)
    write = _columns(vectors.write, chunk)

    # O = S Q^T e + Y P and S = S e_last + (Y f beta) K. An accumulator takes the unit of the operand added to it,
    # and `least` keeps it finite in that unit.
    least = state_unit * 2.0**-66
    mixed, o_unit = _narrow(y * _columns(vectors.mix, chunk) if HALF else y, least, dtype, SQUARE)
    o = scale_rows(o, state_unit * _reciprocal(o_unit))
    o = warpgroup_mma(mixed, slot(buffers.scores, chunk), o, is_async=True)
    update, unit = _narrow(y * write, least * decay, dtype, STATE)
    state = warpgroup_mma(update, k, scale_rows(state, _reciprocal(unit)), is_async=True)
    o, mixed = warpgroup_mma_wait(1, deps=[o, mixed])
    if HALF:
        o = scale_rows(o, o_unit) * _columns(vectors.output, chunk)
    tile.store(o.to(dtype))
    state, update = warpgroup_mma_wait(0, deps=[state, update])
    mbarrier.arrive(slot(buffers.done, chunk))
    return scale_rows(state, unit)


@gluon.jit
def scan_role(
    buffers: Buffers,
    o: gl.tensor,
    o_stride: gl.tensor,
    initial_state: gl.tensor,
    final_state: gl.tensor,
    length: gl.tensor,
    chain: gl.tensor,
    column: gl.tensor,
    K: gl.constexpr,
    V: gl.constexpr,
    V_FIRST: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    """Run the 64 value columns from `column + 64 PART` through the sequence, whose head of the output starts at `o`."""
    WIDTH: gl.constexpr = buffers.k.shape[2]
    STATE: gl.constexpr = accumulator(WIDTH)
    column += 64 * PART
    value = column + gl.arange(0, 64, gl.SliceLayout(1, STATE))
    key = gl.arange(0, WIDTH, gl.SliceLayout(0, STATE))
    state = gl.zeros([64, WIDTH], gl.float32, STATE)
    if initial_state is not None:
        source, inside = state_pointers(initial_state, chain, value, key, K, V, V_FIRST)
        state = gl.load(source, mask=inside, other=0.0).to(gl.float32)
    for chunk in range(gl.cdiv(length, CHUNK)):
        state = _step(state, buffers, chunk, PART)
    whole = length // CHUNK
    if length % CHUNK > 0:
        rest = o + whole.to(gl.int64) * CHUNK * o_stride + column
        store_rows(rest, o_stride, slot(buffers.v[PART], whole), length % CHUNK, V - column)
    if final_state is not None:
        target, inside = state_pointers(final_state, chain, value, key, K, V, V_FIRST)
        gl.store(target, state, mask=inside)
