"""The two small roles that feed the others: one moves tiles, and one turns the gates into vectors."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from deltaflux.device.gates import Gates, activate_gates, load_gates
from deltaflux.device.hopper.chunks import CHUNK, Span, chunk_box
from deltaflux.device.hopper.compat import tma_load, tma_store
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
) -> None:
    """When a chunk is done, store its output unless it is short, and load the next chunk that uses its slot."""
    SCANS: gl.constexpr = len(buffers.v)
    STAGES: gl.constexpr = buffers.k.shape[0]
    chunks = gl.cdiv(span.length, CHUNK)
    for old in range(-STAGES, chunks):
        new = old + STAGES
        loaded = slot(buffers.loaded, new)
        if old >= 0:
            await_step(buffers.done, old)
            if old < span.length // CHUNK:
                fence_async_shared()
                for i in gl.static_range(SCANS):
                    tma_store(o, chunk_box(span, old, head, column + 64 * i), slot(buffers.v[i], old))
        if new < chunks:
            mbarrier.expect(loaded, 2 * k.block_type.nbytes + SCANS * v.block_type.nbytes)
            tma_load(k, chunk_box(span, new, key_head, 0), loaded, slot(buffers.k, new))
            tma_load(q, chunk_box(span, new, key_head, 0), loaded, slot(buffers.q, new))
            tma.store_wait(0)
            for i in gl.static_range(SCANS):
                tma_load(v, chunk_box(span, new, head, column + 64 * i), loaded, slot(buffers.v[i], new))
    tma.store_wait(0)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def gate_role(
    buffers: Buffers,
    gates: Gates,
    length: gl.tensor,
    RAW_GATE: gl.constexpr,
    BETA_RANGE: gl.constexpr,
) -> None:
    vectors = buffers.vectors
    token = gl.arange(0, CHUNK, _TOKENS)
    next_g, next_beta = load_gates(gates, token, length)
    for chunk in range(gl.cdiv(length, CHUNK)):
        g, beta = activate_gates(gates, next_g, next_beta, token < length, RAW_GATE, BETA_RANGE)
        token += CHUNK
        next_g, next_beta = load_gates(gates, token, length)
        gate, total = gl.associative_scan(g, 0, _add), gl.sum(g, 0)
        await_step(buffers.done, chunk - buffers.k.shape[0])
        slot(vectors.gate, chunk).store(gate)
        slot(vectors.beta, chunk).store(beta)
        slot(vectors.total, chunk).store(total + gl.zeros_like(g))
        mbarrier.arrive(slot(buffers.loaded, chunk))
