"""The two small roles that feed the others: one moves tiles, and one turns the gates into vectors."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from deltaflux.device.gates import Gates, activate_gates, load_gates
from deltaflux.device.hopper.chunks import CHUNK, Span, chunk_box, chunk_of, clear_slot
from deltaflux.device.hopper.compat import tma_load, tma_store
from deltaflux.device.hopper.flags import await_stores, raise_flags
from deltaflux.device.hopper.layouts import running_sum
from deltaflux.device.hopper.rings import await_step, slot
from deltaflux.ops.delta_rule.hopper.buffers import Buffers, solved_slot

_TOKENS = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))


@gluon.jit
def _load_values(
    buffers: Buffers, v: tma.tensor_descriptor, box: gl.tuple, step: gl.tensor, ring: gl.shared_memory_descriptor
) -> None:
    for i in gl.static_range(len(buffers.v)):
        tma_load(v, (box[0], box[1], box[2], box[3] + 64 * i), slot(ring, step), slot(buffers.v[i], step))


@gluon.jit
def copy_role(
    buffers: Buffers,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    o: tma.tensor_descriptor,
    y: tma.tensor_descriptor,
    span: Span,
    place: gl.tuple,
    flags: gl.tuple,
    flag_stride: gl.tensor,
    REVERSE: gl.constexpr,
) -> None:
    """When a step is done, store its output and Y unless it is short, and load the next chunks that use its slots.

    The tile role does not wait for v, except in the short chunk, which is cleared first.
    """
    QUERIES: gl.constexpr = REVERSE or o is not None
    SCANS: gl.constexpr = len(buffers.v)
    STAGES: gl.constexpr = buffers.k.shape[0]
    KEY_BYTES: gl.constexpr = (2 if QUERIES else 1) * k.block_type.nbytes
    VALUE_BYTES: gl.constexpr = SCANS * v.block_type.nbytes
    key_head, head, column = place
    chunks = gl.cdiv(span.length, CHUNK)
    for old in range(-STAGES, chunks):
        if old >= 0:
            await_step(buffers.done, old)
            if o is not None:
                finished = chunk_of(old, span.length, REVERSE)
                if finished < span.length // CHUNK:
                    fence_async_shared()
                    for i in gl.static_range(SCANS):
                        tma_store(o, chunk_box(span, finished, head, column + 64 * i), slot(buffers.v[i], old))
                        if y is not None:
                            box = chunk_box(span, finished, head, column + 64 * i)
                            tma_store(y, box, solved_slot(buffers, old, i))
        new = old + STAGES
        if new < chunks:
            chunk, loaded = chunk_of(new, span.length, REVERSE), slot(buffers.loaded, new)
            mbarrier.expect(loaded, KEY_BYTES, pred=chunk < span.length // CHUNK)
            mbarrier.expect(loaded, KEY_BYTES + VALUE_BYTES, pred=chunk == span.length // CHUNK)
            tma_load(k, chunk_box(span, chunk, key_head, 0), loaded, slot(buffers.k, new))
            if y is not None:
                tma.store_wait(0)
            if QUERIES:
                tma_load(q, chunk_box(span, chunk, key_head, 0), loaded, slot(buffers.q, new))
        new = old + buffers.v[0].shape[0]
        if (new >= 0) & (new < chunks):
            chunk = chunk_of(new, span.length, REVERSE)
            tma.store_wait(0)
            if chunk < span.length // CHUNK:
                mbarrier.expect(slot(buffers.ready, new), VALUE_BYTES)
                _load_values(buffers, v, chunk_box(span, chunk, head, column), new, buffers.ready)
            else:
                mbarrier.arrive(slot(buffers.ready, new))
                _load_values(buffers, v, chunk_box(span, chunk, head, column), new, buffers.loaded)
        if flags is not None:  # noqa: SIM102
            # A scan role starts a block by waiting until the state that it saved for the last one has arrived.
            if (old > 0) & ((chunks - old) % 2 == 0):
                await_stores(SCANS)
                raise_flags(flags, (chunks - old) // 2 * flag_stride)
    tma.store_wait(0)
    if flags is not None:
        await_step(buffers.done, chunks)
        await_stores(0)
        raise_flags(flags, 0)


@gluon.jit
def _clear_short_chunk(buffers: Buffers, step: gl.tensor, count: gl.tensor, REVERSE: gl.constexpr) -> None:
    """The rows from `count` on belong to another sequence, and may hold NaN."""
    await_step(buffers.loaded, step)
    # Going forward, a stray row of q spoils only its own output, which is never stored.
    rings = buffers.v + ((buffers.k, buffers.q) if REVERSE else (buffers.k,))
    for row in range(count, gl.cdiv(count, 4) * 4):
        for i in gl.static_range(len(rings)):
            clear_slot(rings[i], step, row, 1)
    for band in range(gl.cdiv(count, 4), CHUNK // 4):
        for i in gl.static_range(len(rings)):
            clear_slot(rings[i], step, band, 4)
    fence_async_shared()
    mbarrier.arrive(buffers.cleared.index(0))


@gluon.jit
def gate_role(
    buffers: Buffers,
    gates: Gates,
    length: gl.tensor,
    RAW_GATE: gl.constexpr,
    BETA_RANGE: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    vectors = buffers.vectors
    token = gl.arange(0, CHUNK, _TOKENS) + (gl.maximum(chunk_of(0, length, True), 0) * CHUNK if REVERSE else 0)
    next_g, next_beta = load_gates(gates, token, length)
    for step in range(gl.cdiv(length, CHUNK)):
        g, beta = activate_gates(gates, next_g, next_beta, token < length, RAW_GATE, BETA_RANGE)
        token = gl.maximum(token - CHUNK, 0) if REVERSE else token + CHUNK
        next_g, next_beta = load_gates(gates, token, length)
        gate, total = running_sum(g), gl.sum(g, 0)
        await_step(buffers.done, step - buffers.k.shape[0])
        slot(vectors.gate, step).store(gate)
        slot(vectors.beta, step).store(beta)
        slot(vectors.total, step).store(total + gl.zeros_like(g))
        mbarrier.arrive(slot(buffers.loaded, step))
        if chunk_of(step, length, REVERSE) == length // CHUNK:
            _clear_short_chunk(buffers, step, length % CHUNK, REVERSE)
