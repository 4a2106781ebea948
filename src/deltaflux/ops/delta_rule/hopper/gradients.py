"""The gradients of q and k, and the parts of those of the gates, for bfloat16.

A program takes a block of 128 tokens of one key head. It holds dq and dk in registers, and makes a pass for each 128
columns of each of its value heads. The tiles of one pass fill shared memory, so each is loaded as soon as the last pass
has finished with it.

It runs beside the reverse scan, on the SMs which that leaves idle, and follows it from the last block to the first.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.language.extra.cuda import gdc_wait

from deltaflux.device.gates import activate_gates, head_gates, inverse_norm, is_tiny, load_gates, through_norm
from deltaflux.device.hopper.chunks import ChunkDescriptor, clear_rows, store_rows
from deltaflux.device.hopper.compat import barrier, tma_store
from deltaflux.device.hopper.flags import await_flags
from deltaflux.device.hopper.layouts import SHARED_TILE, running_sum, widen
from deltaflux.device.hopper.rings import make_ring
from deltaflux.device.sequences import locate_block
from deltaflux.device.states import saved_slot
from deltaflux.device.hopper.scheduling import always, opaque, varying
from deltaflux.ops.delta_rule.hopper.block import BLOCK, GRAD_O, GRAD_STATE, GRAD_V, ROWS, STATE, TILE, Block, K, Q, Vectors, Y, await_tile, load, finish_pass, shares, start_pass
from deltaflux.ops.delta_rule.kernel_arguments import VARYING, GateParts, gate_arguments, shared_constants
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime.launch import Launch

S = True
_TOKENS = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))
# Ordered so that a thread reads its entries for the columns of a tile four at a time.
_VECTOR = gl.constexpr(gl.SharedLinearLayout([[1], [8], [2], [4], [16], [32], [64]]))


@gluon.jit
def _norm(block: Block, NAME: gl.constexpr, L2NORM: gl.constexpr) -> gl.tensor:
    """Wait for q or k, clear its rows past the block's end, and return what normalises it."""
    tile, factor = block.tiles[NAME].index(0), gl.full([BLOCK], 1.0, gl.float32, ROWS)
    await_tile(block, NAME, gl.to_tensor(0))
    if block.count < BLOCK:
        clear_rows(tile, block.count)
        fence_async_shared()
        barrier()
    if L2NORM:
        x = widen(tile.load(TILE))
        factor = gl.convert_layout(inverse_norm(gl.sum(shares(x * x), 1)), ROWS, assert_trivial=True)
    return factor


@gluon.jit
def _finish(
    gradient: gl.tensor,
    own: gl.tensor,
    factor: gl.tensor,
    x: gl.shared_memory_descriptor,
    other: gl.shared_memory_descriptor,
    L2NORM: gl.constexpr,
) -> gl.tensor:
    """dq or dk, with the diagonal of F added and the norm gone through."""
    gradient += widen(other.load(TILE)) * own[:, None]
    if L2NORM:
        rows = widen(x.load(TILE))
        along = gl.convert_layout(gl.sum(shares(gradient * rows), 1), ROWS, assert_trivial=True)
        gradient = through_norm(gradient, rows, along[:, None], factor[:, None])
    return gradient.to(x.dtype)


@gluon.jit(do_not_specialize=("slices", "sequences", "state_edges", "gradient_edges", *VARYING))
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
    S: gl.constexpr,
) -> None:
    """`flags` are [blocks, HV, slices], for the programs of the reverse scan."""
    PASSES: gl.constexpr = (V + BLOCK - 1) // BLOCK
    key_heads, index = heads // group, gl.num_programs(0) - 1 - gl.program_id(0)
    number, key_head = index // key_heads, index % key_heads
    sequence, batch, start, length, first = locate_block(cu_seqlens, number, sequences, tokens, BLOCK)
    if first < length:
        rows, count, first_head = (batch, start + first), gl.minimum(length - first, BLOCK), key_head * group
        state = saved_slot(state_edges, sequence, (batch, start, length), tokens, first, BLOCK)
        grad_state = saved_slot(gradient_edges, sequence, (batch, start, length), tokens, first + BLOCK, BLOCK)
        tiles, loaded, vectors = (), (), ()
        for _ in gl.static_range(7):  # Apart, as the compiler puts barriers between accesses to one allocation.
            tiles += (gl.allocate_shared_memory(k.dtype, [1, BLOCK, BLOCK], SHARED_TILE),)
            loaded += (make_ring(1, 1),)
        origins = (rows, rows, rows, (state, state), (grad_state, grad_state), rows, rows)
        block = Block(tiles, loaded, (y, grad_v, grad_o, states, grad_states, q, k), origins, count)
        fence_async_shared()
        barrier()
        load(block, K, (key_head, 0, True))
        load(block, Q, (key_head, 0, True))
        load(block, Y, (first_head, 0, True))
        g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
        token = gl.arange(0, BLOCK, _TOKENS)
        gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, rows[1], first_head)
        stored = load_gates(gates, token, count)
        await_flags(flags + (number * heads + first_head) * slices, group * slices)
        for name in gl.static_range(GRAD_STATE, Y, -1):
            load(block, name, (first_head, 0, True))
        key, query = _norm(block, K, L2NORM), _norm(block, Q, L2NORM)

        for _ in gl.static_range(5):
            vectors += (gl.allocate_shared_memory(gl.float32, [BLOCK], _VECTOR),)
        vectors = Vectors(*vectors)
        vectors.query.store(query)
        vectors.key.store(key)
        zero = gl.zeros([BLOCK, BLOCK], gl.float32, TILE)
        sums = zero, zero, shares(zero)
        for step in range(group * PASSES):
            decay, strength = activate_gates(gates, stored[0], stored[1], token < count, A_log is not None, BETA_RANGE)
            head = first_head + gl.minimum((step + 1) // PASSES, group - 1)
            gate, total, keys = running_sum(decay), gl.sum(decay, 0), vectors.key.load(_TOKENS)
            vectors.gate.store(gate)
            vectors.strength.store(strength * keys)
            vectors.recall.store(gl.where(is_tiny(strength), strength, 1.0) * keys * -1.0)
            place = ((number.to(gl.int64) * heads + first_head) * PASSES + opaque(step)) * BLOCK
            parts = (g_parts + place, beta_parts + place, leaving_parts + place)
            following = (head, (step + 1) % PASSES * BLOCK, step + 1 < group * PASSES)
            started = start_pass(sums, block, vectors, (total, scale), parts, step, following, S)
            gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, varying(rows[1], step), head)
            stored = load_gates(gates, varying(token, step), count)
            sums = finish_pass(started, block, parts, step, following, S)

        # dq and dk go out through two spent tiles.
        own = gl.convert_layout(gl.sum(sums[2], 1), ROWS, assert_trivial=True)
        row = ((batch.to(gl.int64) * tokens + rows[1]) * key_heads + key_head) * KEYS
        for i in gl.static_range(2):
            if always(count, i):
                x, other, tile = tiles[Q + i].index(0), tiles[K - i].index(0), tiles[i].index(0)
                tile.store(_finish(sums[i], own, (vectors.key if i else vectors.query).load(ROWS), x, other, L2NORM))
                fence_async_shared()
                barrier()
                if count < BLOCK:
                    store_rows((grad_k if i else grad_q) + row, key_heads * KEYS, tile, count, KEYS)
                else:
                    tma_store(k_chunks if i else q_chunks, (batch, rows[1], key_head, 0), tile)
        tma.store_wait(0)
    if index == 0:
        gdc_wait()  # So that whatever follows this kernel also follows the scan.


def plan(
    problem: Problem, forward: Scan, reverse: Scan, targets: tuple[Tensor, Tensor], flags: Tensor
) -> tuple[Launch, GateParts]:
    """`targets` are dq and dk."""
    blocks, heads, slices = flags.shape
    shape = (blocks, heads, -(-problem.v.shape[3] // BLOCK.value), BLOCK.value)
    parts = GateParts(*(flags.new_empty(shape, dtype=torch.float32) for _ in GateParts._fields))
    sources = (forward.solved, reverse.o, reverse.v, forward.states, reverse.states, problem.q, problem.k)
    descriptors = [ChunkDescriptor(x, BLOCK.value, BLOCK.value) for x in (*sources, *targets)]
    counts = (slices, problem.sequences, forward.edges, reverse.edges)
    launch = Launch(
        hopper_chunk_gradients,
        programs=blocks * problem.k.shape[2],
        arguments=(*descriptors, *targets, *parts, flags, *counts, *gate_arguments(problem)),
        constants=(*shared_constants(problem)[:4], S),
        warps=8,
        dependent=True,
        scratch=parts,
    )
    return launch, parts
