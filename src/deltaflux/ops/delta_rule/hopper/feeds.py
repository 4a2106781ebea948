"""The two small roles that feed the others: one moves tiles, and one turns the gates into vectors."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.language.extra.cuda import gdc_launch_dependents

from deltaflux.device.gates import Gates, activate_gates, load_gates
from deltaflux.device.hopper.chunks import CHUNK, Span, chunk_box, chunk_of
from deltaflux.device.hopper.compat import tma_load, tma_store
from deltaflux.device.hopper.flags import await_stores, raise_flag
from deltaflux.device.hopper.layouts import running_sum
from deltaflux.device.hopper.rings import await_step, slot
from deltaflux.ops.delta_rule.hopper.buffers import Buffers

_TOKENS = gl.constexpr(gl.BlockedLayout([1], [32], [2], [0]))


@gluon.jit
def copy_role(
    buffers: Buffers,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    o: tma.tensor_descriptor,
    span: Span,
    key_head: gl.tensor,
    head: gl.tensor,
    column: gl.tensor,
    flags: gl.tensor,
    flag_stride: gl.tensor,
    REVERSE: gl.constexpr,
) -> None:
    """When a step is done, store its output unless it is short, and load the next chunk that uses its slot."""
    QUERIES: gl.constexpr = REVERSE or o is not None
    SCANS: gl.constexpr = len(buffers.v)
    STAGES: gl.constexpr = buffers.k.shape[0]
    chunks = gl.cdiv(span.length, CHUNK)
    if REVERSE:
        gdc_launch_dependents()
    for old in range(-STAGES, chunks):
        new = old + STAGES
        loaded = slot(buffers.loaded, new)
        if old >= 0:
            await_step(buffers.done, old)
            if o is not None:
                finished = chunk_of(old, span.length, REVERSE)
                if finished < span.length // CHUNK:
                    fence_async_shared()
                    for i in gl.static_range(SCANS):
                        tma_store(o, chunk_box(span, finished, head, column + 64 * i), slot(buffers.v[i], old))
        if new < chunks:
            chunk = chunk_of(new, span.length, REVERSE)
            mbarrier.expect(loaded, (2 if QUERIES else 1) * k.block_type.nbytes + SCANS * v.block_type.nbytes)
            tma_load(k, chunk_box(span, chunk, key_head, 0), loaded, slot(buffers.k, new))
            if QUERIES:
                tma_load(q, chunk_box(span, chunk, key_head, 0), loaded, slot(buffers.q, new))
            tma.store_wait(0)
            for i in gl.static_range(SCANS):
                tma_load(v, chunk_box(span, chunk, head, column + 64 * i), loaded, slot(buffers.v[i], new))
        if flags is not None:  # noqa: SIM102
            # A scan role starts a block by waiting until the state that it saved for the last one has arrived.
            if (old > 0) & ((chunks - old) % 2 == 0):
                await_stores(SCANS)
                raise_flag(flags + (chunks - old) // 2 * flag_stride)
    tma.store_wait(0)
    if flags is not None:
        await_step(buffers.done, chunks)
        await_stores(0)
        raise_flag(flags)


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
    if REVERSE:
        gdc_launch_dependents()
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
