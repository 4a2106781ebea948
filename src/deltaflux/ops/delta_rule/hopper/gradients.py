"""The gradients of q and k, and the parts of those of the gates, for bfloat16.

A program takes a block of 128 tokens, and a run of key heads in turn. For each it holds dq and dk in registers, and
makes a pass for each 128 columns of each value head. The tiles of one pass fill shared memory, so each is loaded as
soon as the last pass has finished with it.

It runs beside the reverse scan, on the SMs which that leaves idle, and follows it from the last block to the first.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.language.extra.cuda import gdc_wait

from deltaflux.device.gates import activate_gates, head_gates, inverse_norm, is_tiny, load_gates, through_norm
from deltaflux.device.hopper.chunks import ChunkDescriptor, clear_rows, store_rows
from deltaflux.device.hopper.compat import barrier, tma_store
from deltaflux.device.hopper.flags import await_flags, read_flags
from deltaflux.device.hopper.layouts import SHARED_TILE, running_sum, widen
from deltaflux.device.hopper.rings import make_ring
from deltaflux.device.hopper.scheduling import always, opaque, varying
from deltaflux.device.sequences import locate_block
from deltaflux.device.states import saved_slot
from deltaflux.ops.delta_rule.hopper.block import (
    BLOCK,
    GRAD_STATE,
    ROWS,
    STATE,
    TILE,
    Block,
    K,
    Q,
    Vectors,
    Y,
    await_tile,
    finish_pass,
    load,
    shares,
    start_pass,
)
from deltaflux.ops.delta_rule.kernel_arguments import VARYING, gate_arguments, shared_constants
from deltaflux.ops.delta_rule.problem import GateParts, Problem, Scan
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import count_blocks

_WAVES = 3.5
_VECTORS = gl.constexpr(len(Vectors._fields))
_TOKENS = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))
# Ordered so that a thread reads its entries for the columns of a tile four at a time.
_VECTOR = gl.constexpr(gl.SharedLinearLayout([[1], [8], [2], [4], [16], [32], [64]]))


@gluon.jit
def _allocate(sources: gl.tuple, origins: gl.tuple, count: gl.tensor) -> gl.tuple:
    # Each is its own allocation: the compiler puts a barrier between accesses to the same one.
    tiles, loaded, vectors = (), (), ()
    for _ in gl.static_range(len(sources)):
        tiles += (gl.allocate_shared_memory(sources[K].dtype, [1, BLOCK, BLOCK], SHARED_TILE),)
        loaded += (make_ring(1, 1),)
    for _ in gl.static_range(_VECTORS):
        vectors += (gl.allocate_shared_memory(gl.float32, [BLOCK], _VECTOR),)
    fence_async_shared()
    barrier()
    return Block(tiles, loaded, sources, origins, count), Vectors(*vectors)


@gluon.jit
def _start_key_head(
    block: Block, vectors: Vectors, key_head: gl.tensor, head: gl.tensor, turn: gl.tensor, L2NORM: gl.constexpr
) -> None:
    """Load what the last pass could not, clear the rows of q and k past the block's end, and store their norms."""
    load(block, K, (key_head, 0, True))
    load(block, Q, (key_head, 0, True))
    load(block, Y, (head, 0, turn == 0))
    tma.store_wait(0)
    barrier()
    for name in gl.static_range(GRAD_STATE, Y, -1):
        load(block, name, (head, 0, (turn == 0) | (name >= STATE)))
    for name in gl.static_range(K, GRAD_STATE, -1):
        tile, factor = block.tiles[name].index(varying(0, turn)), gl.full([BLOCK], 1.0, gl.float32, ROWS)
        await_tile(block, name, turn)
        if block.count < BLOCK:
            clear_rows(tile, block.count)
            fence_async_shared()
            barrier()
        if L2NORM:
            x = widen(tile.load(TILE))
            factor = gl.convert_layout(inverse_norm(gl.sum(shares(x * x), 1)), ROWS, assert_trivial=True)
        (vectors.key if name == K else vectors.query).store(factor)


@gluon.jit
def _store_vectors(vectors: Vectors, decay: gl.tensor, beta: gl.tensor) -> gl.tensor:
    """Returns the sum of g over the block."""
    gate, total, key = running_sum(decay), gl.sum(decay, 0), vectors.key.load(_TOKENS)
    vectors.gate.store(gate)
    vectors.strength.store(beta * key)
    vectors.recall.store(gl.where(is_tiny(beta), beta, 1.0) * key * -1.0)
    return total


@gluon.jit
def _finish_key_head(
    sums: gl.tuple,
    block: Block,
    vectors: Vectors,
    targets: gl.tuple,
    key_head: gl.tensor,
    stride: gl.tensor,
    KEYS: gl.constexpr,
    L2NORM: gl.constexpr,
) -> None:
    """Add the diagonal of F to dq and dk, go through the norms, and store them by way of the states' tiles."""
    own = gl.convert_layout(gl.sum(sums[2], 1), ROWS, assert_trivial=True)
    for i in gl.static_range(2):
        if always(key_head, i):
            zeroth, tile = varying(0, key_head + i), block.tiles[STATE + i].index(0)
            gradient = sums[i] + widen(block.tiles[K - i].index(zeroth).load(TILE)) * own[:, None]
            if L2NORM:
                x, factor = widen(block.tiles[Q + i].index(zeroth).load(TILE)), vectors.key if i else vectors.query
                along = gl.convert_layout(gl.sum(shares(gradient * x), 1), ROWS, assert_trivial=True)
                gradient = through_norm(gradient, x, along[:, None], factor.load(ROWS)[:, None])
            tile.store(gradient.to(tile.dtype))
            fence_async_shared()
            barrier()
            if block.count < BLOCK:
                store_rows(targets[i][1], stride, tile, block.count, KEYS)
            else:
                tma_store(targets[i][0], block.origins[Q] + (key_head, 0), tile)


@gluon.jit(do_not_specialize=("slices", "run", "singles", "sequences", "state_edges", "gradient_edges", *VARYING))
def hopper_chunk_gradients(
    y: tma.tensor_descriptor,
    grad_v: tma.tensor_descriptor,
    grad_o: tma.tensor_descriptor,
    states: tma.tensor_descriptor,
    grad_states: tma.tensor_descriptor,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    q_chunks: tma.tensor_descriptor,
    k_chunks: tma.tensor_descriptor,
    grad_q: gl.tensor,
    grad_k: gl.tensor,
    g_parts: gl.tensor,
    beta_parts: gl.tensor,
    leaving_parts: gl.tensor,
    flags: gl.tensor,
    slices: gl.int32,
    run: gl.int32,
    singles: gl.int32,
    sequences: gl.int32,
    state_edges: gl.int32,
    gradient_edges: gl.int32,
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
    KEYS: gl.constexpr,
    V: gl.constexpr,
    L2NORM: gl.constexpr,
    BETA_RANGE: gl.constexpr,
) -> None:
    """`flags` are [blocks, HV, slices], from the reverse scan. The last `singles` programs have runs of one."""
    PASSES: gl.constexpr = (V + BLOCK - 1) // BLOCK
    key_heads, index = heads // group, gl.num_programs(0) - 1 - gl.program_id(0)
    item = gl.where(index < singles, index, singles + (index - singles) * run)
    run, number, first_key_head = gl.where(index < singles, 1, run), item // key_heads, item % key_heads
    first_head, steps = first_key_head * group, run * group * PASSES
    flags += (number * heads + first_head) * slices
    seen = read_flags(flags, run * group * slices)
    sequence, batch, start, length, first = locate_block(cu_seqlens, number, sequences, tokens, BLOCK)
    if first < length:
        rows, count = (batch, start + first), gl.minimum(length - first, BLOCK)
        g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
        token = gl.arange(0, BLOCK, _TOKENS)
        gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, rows[1], first_head)
        stored = load_gates(gates, token, count)
        state = saved_slot(state_edges, sequence, (batch, start, length), tokens, first, BLOCK)
        grad_state = saved_slot(gradient_edges, sequence, (batch, start, length), tokens, first + BLOCK, BLOCK)
        origins = (rows, rows, rows, (state, state), (grad_state, grad_state), rows, rows)
        block, vectors = _allocate((y, grad_v, grad_o, states, grad_states, q, k), origins, count)
        await_flags(flags, run * group * slices, seen)
        for turn in range(run):
            key_head = first_key_head + turn
            _start_key_head(block, vectors, key_head, key_head * group, turn, L2NORM)
            zero = gl.zeros([BLOCK, BLOCK], gl.float32, TILE)
            sums, end = (zero, zero, shares(zero)), (turn + 1) * group * PASSES
            for step in range(end - group * PASSES, end):
                decay, strength = activate_gates(
                    gates, stored[0], stored[1], token < count, A_log is not None, BETA_RANGE
                )
                total = _store_vectors(vectors, decay, strength)
                place = ((number.to(gl.int64) * heads + first_head) * PASSES + opaque(step)) * BLOCK
                parts = (g_parts + place, beta_parts + place, leaving_parts + place)
                head, column = first_head + gl.minimum(step + 1, steps - 1) // PASSES, (step + 1) % PASSES * BLOCK
                started = start_pass(
                    sums, block, vectors, (total, scale), parts, step, (head, column, step + 1 < steps)
                )
                gates = head_gates(
                    g, beta, A_log, dt_bias, g_strides, beta_strides, batch, varying(rows[1], step), head
                )
                stored = load_gates(gates, varying(token, step), count)
                sums = finish_pass(started, block, parts, step, (head, column, step + 1 < end))
            row = ((batch.to(gl.int64) * tokens + rows[1]) * key_heads + opaque(key_head)) * KEYS
            targets = ((q_chunks, grad_q + row), (k_chunks, grad_k + row))
            _finish_key_head(sums, block, vectors, targets, key_head, key_heads * KEYS, KEYS, L2NORM)
        tma.store_wait(0)
    if gl.program_id(0) == 0:
        gdc_wait()  # So that whatever follows this kernel also follows the scan.


def _runs(blocks: int, key_heads: int, gpu: Gpu) -> tuple[int, int]:
    """Key heads for a program, and how many go singly at the end. Long runs overlap, and short ones spread evenly."""
    fitting = (run for run in range(1, key_heads + 1) if key_heads % run == 0)
    run = max((run for run in fitting if blocks * key_heads >= _WAVES * run * gpu.processors), default=1)
    return run, min(-(-run * gpu.processors // (2 * key_heads)), blocks) * key_heads


def new_parts(problem: Problem, gpu: Gpu) -> GateParts:
    batch, tokens, heads, values = problem.v.shape
    shape = (
        count_blocks(problem.cu_seqlens, batch, tokens, BLOCK.value),
        heads,
        -(-values // BLOCK.value),
        BLOCK.value,
    )
    return GateParts._make(problem.v.new_empty(shape, dtype=torch.float32) for _ in GateParts._fields)


def plan(
    problem: Problem, forward: Scan, reverse: Scan, targets: Sequence[Tensor], parts: GateParts, flags: Tensor, gpu: Gpu
) -> Launch:
    """`targets` are dq and dk."""
    blocks, _, slices = flags.shape
    sources: Any = (forward.solved, reverse.o, reverse.v, forward.states, reverse.states, problem.q, problem.k)
    descriptors = [ChunkDescriptor(x, BLOCK.value, BLOCK.value) for x in (*sources, *targets)]
    run, singles = _runs(blocks, problem.k.shape[2], gpu)
    counts = (slices, run, singles, problem.sequences, forward.edges, reverse.edges)
    return Launch(
        hopper_chunk_gradients,
        programs=singles + (blocks * problem.k.shape[2] - singles) // run,
        arguments=(*descriptors, *targets, *parts, flags, *counts, *gate_arguments(problem)),
        constants=shared_constants(problem)[:4],
        warps=8,
        dependent=True,
    )
