"""The chunked forward pass as one warp-specialised kernel.

A program runs one value head of one sequence, or a slice of its value columns. Matrices are transposed, with tokens
along columns, so the state S [V, K] is a left operand and never leaves registers. For a chunk, with G the running
sum of g, e = exp(G), f = exp(G_last - G) and D[i, j] = exp(G_j - G_i) for i <= j:

    T = (I + strictly upper part of beta_i D K K^T)^-1        P = scale beta_i D K Q^T
    Y = (V - S K^T e) T        O = scale S Q^T e + Y P        S <- e_last S + (Y f beta) K

Role  Warps  Copies  Waits for  Writes                       Signals
copy  1      1       done       q, k, v; o to global memory  loaded
gate  2      1       done       G and beta                   loaded
tile  4      2 or 1  loaded     T, P and the scan's vectors  ready
scan  4      1 or 2  ready      o, over v                    done

Programs never wait for each other.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.language.extra.cuda import gdc_wait

from deltaflux.device.gates import head_gates
from deltaflux.device.hopper.chunks import ChunkDescriptor, Span
from deltaflux.device.sequences import sequence_bounds
from deltaflux.ops.delta_rule.hopper.buffers import allocate_buffers
from deltaflux.ops.delta_rule.hopper.feeds import copy_role, gate_role
from deltaflux.ops.delta_rule.hopper.scan import scan_role
from deltaflux.ops.delta_rule.hopper.tiles import tile_role
from deltaflux.ops.delta_rule.kernel_arguments import VARYING, chunk_arguments, shared_constants
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime import guard
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


@gluon.jit(do_not_specialize=VARYING)
def hopper_chunk_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    o_chunks: tma.tensor_descriptor,
    o: gl.tensor,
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
    REGISTERS: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = (V + 64 * SCANS - 1) // (64 * SCANS)
    chain, column = gl.program_id(0) // PARTS, gl.program_id(0) % PARTS * (64 * SCANS)
    head = chain % heads
    batch, start, length = sequence_bounds(cu_seqlens, chain // heads, tokens)
    g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
    gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
    buffers = allocate_buffers(k.dtype, k.block_type.shape[3], STAGES, SCANS)
    fence_async_shared()

    # The second of the four warpgroups takes the other 64 columns, or else every other chunk's tiles.
    span = Span(batch, start, length)
    o += ((batch.to(gl.int64) * tokens + start) * heads + head) * V
    gl.warp_specialize(
        [
            (scan_role, (buffers, o, heads * V, initial_state, final_state, length, chain, column, K, V, V_FIRST, 0)),
            (scan_role, (buffers, o, heads * V, initial_state, final_state, length, chain, column, K, V, V_FIRST, 1))
            if SCANS == 2
            else (tile_role, (buffers, length, scale, 1, 2, L2NORM)),
            (tile_role, (buffers, length, scale, 0, 3 - SCANS, L2NORM)),
            (copy_role, (buffers, q, k, v, o_chunks, span, head // group, head, column)),
            (gate_role, (buffers, gates, length, A_log is not None, BETA_RANGE)),
        ],
        [4, 4, 1, 2],
        [REGISTERS[0], REGISTERS[1], 24, 24],
    )
    if cu_seqlens is not None:
        gdc_wait()  # For the guard kernel, which this one overlaps.


class Config(NamedTuple):
    scans: int  # Scan roles, of 64 value columns each.
    stages: int  # Chunks of q, k and v in shared memory.
    registers: tuple[int, int]  # Of the second and third warpgroups; the first gets what is left.


NARROW = Config(scans=1, stages=4, registers=(144, 144))
WIDE = Config(scans=2, stages=3, registers=(176, 136))
_WIDE_COST = 1.7
"""A WIDE program's time for a chunk, relative to a NARROW one's. Measured on an H100."""


def configs(problem: Problem) -> tuple[Config, ...]:
    """The configurations that some length or batch size can select. float16 needs too many registers for WIDE."""
    return (NARROW, WIDE) if problem.v.shape[3] > 64 and problem.v.dtype == torch.bfloat16 else (NARROW,)


def _programs(problem: Problem, config: Config) -> int:
    _, _, heads, values = problem.v.shape
    return problem.sequences * heads * -(-values // (64 * config.scans))


def choose_config(problem: Problem, gpu: Gpu) -> Config:
    """The one whose waves of programs end first, if sequences are equally long. Both give the same bits."""
    narrow, wide = (-(-_programs(problem, config) // gpu.processors) for config in (NARROW, WIDE))
    return WIDE if wide * _WIDE_COST < narrow and WIDE in configs(problem) else NARROW


def _launches(problem: Problem, o: Tensor, final_state: Tensor | None, config: Config) -> list[Launch]:
    width = 64 if problem.k.shape[3] <= 64 else 128
    descriptors = map(ChunkDescriptor, (problem.q, problem.k, problem.v, o), (width, width, 64, 64))
    launch = Launch(
        hopper_chunk_forward,
        programs=_programs(problem, config),
        arguments=(*descriptors, *chunk_arguments(problem, o, final_state)),
        constants=shared_constants(problem) + config,
        warps=4,
        dependent=problem.cu_seqlens is not None,
    )
    return [*guard.plan(problem.cu_seqlens, o, overlap=True), launch]


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu) -> list[Launch]:
    return _launches(problem, o, final_state, choose_config(problem, gpu))


def plans(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu) -> list[Launch]:
    return [launch for config in configs(problem) for launch in _launches(problem, o, final_state, config)]
