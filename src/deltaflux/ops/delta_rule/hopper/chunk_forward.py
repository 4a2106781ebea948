"""The chunked forward pass as one warp-specialised kernel."""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.language.extra.cuda import gdc_wait

from deltaflux.device.gates import head_gates
from deltaflux.device.hopper.chunks import ChunkDescriptor, Span
from deltaflux.device.sequences import sequence_bounds
from deltaflux.ops.delta_rule.hopper.buffers import allocate_buffers
from deltaflux.ops.delta_rule.hopper.load import load_role
from deltaflux.ops.delta_rule.hopper.scan import scan_role
from deltaflux.ops.delta_rule.hopper.tiles import tile_role
from deltaflux.ops.delta_rule.kernel_arguments import VARYING, shared_arguments, shared_constants
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.launch import Launch


@gluon.jit(do_not_specialize=VARYING)
def hopper_chunk_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    o: tma.tensor_descriptor,
    final_state: gl.tensor,
    initial_state: gl.tensor,
    g: gl.tensor,
    beta: gl.tensor,
    A_log: gl.tensor,
    dt_bias: gl.tensor,
    cu_seqlens: gl.tensor,
    g_batch: gl.int64,
    g_token: gl.int64,
    g_head: gl.int64,
    beta_batch: gl.int64,
    beta_token: gl.int64,
    beta_head: gl.int64,
    tokens: gl.int32,
    heads: gl.int32,
    group: gl.int32,
    scale: gl.float32,
    K: gl.constexpr,
    V: gl.constexpr,
    L2NORM: gl.constexpr,
    BETA_RANGE: gl.constexpr,
    V_FIRST: gl.constexpr,
    SCANS: gl.constexpr,
    STAGES: gl.constexpr,
    TILE_STAGES: gl.constexpr,
    EARLY: gl.constexpr,
    LOADER: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = (V + 64 * SCANS - 1) // (64 * SCANS)
    RAW_GATE: gl.constexpr = A_log is not None
    index, column = gl.program_id(0) // PARTS, gl.program_id(0) % PARTS * (64 * SCANS)
    sequence, head = index // heads, index % heads
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)

    span = Span(batch, start, length)
    gates = head_gates(g, beta, A_log, dt_bias, (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head), batch, start, head)
    buffers = allocate_buffers(k.dtype, k.block_type.shape[4], STAGES, TILE_STAGES, SCANS)
    fence_async_shared()
    if SCANS == 2:
        gl.warp_specialize([
            (scan_role, (buffers, o, initial_state, final_state, span, index, head, column, K, V, V_FIRST, 0, EARLY)),
            (scan_role, (buffers, o, initial_state, final_state, span, index, head, column, K, V, V_FIRST, 1, EARLY)),
            (tile_role, (buffers, length, scale, 0, 1, L2NORM)),
            (load_role, (buffers, q, k, v, gates, span, head // group, head, column, scale, RAW_GATE, BETA_RANGE)),
        ], [4, 4, 1], [(512 - REGISTERS - LOADER) // 16 * 8, REGISTERS, LOADER])
    else:
        gl.warp_specialize([
            (scan_role, (buffers, o, initial_state, final_state, span, index, head, column, K, V, V_FIRST, 0, EARLY)),
            (tile_role, (buffers, length, scale, 0, 2, L2NORM)),
            (tile_role, (buffers, length, scale, 1, 2, L2NORM)),
            (load_role, (buffers, q, k, v, gates, span, head // group, head, column, scale, RAW_GATE, BETA_RANGE)),
        ], [4, 4, 1], [REGISTERS, REGISTERS, LOADER])
    gdc_wait()


class Config(NamedTuple):
    scans: int
    stages: int
    tile_stages: int
    early: int
    loader: int
    registers: int


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, config: Config = Config(1, 4, 3, 2, 40, 128)) -> Launch:
    width = 64 if problem.q.shape[3] <= 64 else 128
    descriptors = (
        ChunkDescriptor(problem.q, width),
        ChunkDescriptor(problem.k, width),
        ChunkDescriptor(problem.v, 64),
        ChunkDescriptor(o, 64),
    )
    _, _, heads, columns = o.shape
    return Launch(
        hopper_chunk_forward,
        programs=problem.sequences * heads * -(-columns // (64 * config.scans)),
        arguments=(*descriptors, *shared_arguments(problem, final_state)),
        constants=(*shared_constants(problem), *config),
        warps=4,
        dependent=problem.cu_seqlens is not None,
    )
