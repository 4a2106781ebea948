"""The load role: one warp that fetches q, k and v, and turns the gates into vectors."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from deltaflux.device.gates import Gates, activate_gates, load_gates
from deltaflux.device.hopper.chunks import CHUNK, Span, chunk_box
from deltaflux.device.hopper.compat import tma_load
from deltaflux.device.hopper.rings import await_step, slot
from deltaflux.ops.delta_rule.hopper.buffers import Buffers

_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _float16_limit(g: gl.tensor, beta: gl.tensor) -> gl.tensor:
    """Up to this |k|^2 a token stretches the state by at most 1.1, and a chunk's inverse stays below 5,000."""
    return gl.where((g <= 0.0) & (beta >= 0.0) & (beta <= 4.0), gl.fdiv(2.1, gl.maximum(beta, 2.1 / 16.0)), -1.0)


@gluon.jit
def load_role(
    buffers: Buffers,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    gates: Gates,
    span: Span,
    key_head: gl.tensor,
    head: gl.tensor,
    column: gl.tensor,
    scale: gl.tensor,
    RAW_GATE: gl.constexpr,
    BETA_RANGE: gl.constexpr,
) -> None:
    SCANS: gl.constexpr = len(buffers.v)
    row = gl.arange(0, CHUNK, _WARP)
    vectors = buffers.vectors
    next_g, next_beta = load_gates(gates, row, span.length)
    for chunk in range(gl.cdiv(span.length, CHUNK)):
        await_step(buffers.done, chunk - buffers.k.shape[0])
        loaded = slot(buffers.loaded, chunk)
        mbarrier.expect(loaded, 2 * k.block_type.nbytes + SCANS * v.block_type.nbytes)
        tma_load(k, chunk_box(span, chunk, key_head, 0), loaded, slot(buffers.k, chunk))
        tma_load(q, chunk_box(span, chunk, key_head, 0), loaded, slot(buffers.q, chunk))
        for i in gl.static_range(SCANS):
            tma_load(v, chunk_box(span, chunk, head, column + 64 * i), loaded, slot(buffers.v[i], chunk))

        g, beta = activate_gates(gates, next_g, next_beta, row < span.length - chunk * CHUNK, RAW_GATE, BETA_RANGE)
        gate, total = gl.associative_scan(g, 0, _add), gl.sum(g, 0)
        slot(vectors.gate, chunk).store(gate)
        slot(vectors.beta, chunk).store(beta)
        slot(vectors.limit, chunk).store(_float16_limit(g, beta))
        slot(vectors.decay, chunk).store(gl.exp2(total) + gl.zeros_like(g))
        slot(vectors.recall, chunk).store(-gl.exp2(gate))
        slot(vectors.read, chunk).store(gl.exp2(gate) * scale)
        slot(vectors.write, chunk).store(gl.exp2(total - gate) * beta)
        mbarrier.arrive(loaded)
        next_g, next_beta = load_gates(gates, (chunk + 1) * CHUNK + row, span.length)
