"""The chunked scan as one Triton kernel, forward or in reverse.

A program carries some value columns of one head's state through one sequence. docs/kernels.md has the equations.
Everything is transposed, with tokens along columns, so that the state is the left operand of its products and
can stay in registers. For inference it makes each chunk's tiles itself; for training they are prepared.
"""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import activate_gates, decay_parts, head_gates, load_gates
from deltaflux.device.products import product
from deltaflux.device.rows import Head, dense_head, load_tile, store_tile, strided_head
from deltaflux.device.sequences import first_block, sequence_bounds
from deltaflux.device.states import saved_slot, saved_state, state_pointers
from deltaflux.ops.delta_rule.kernel_arguments import (
    STRIDES,
    VARYING,
    gate_arguments,
    shared_constants,
    strided_rows,
    unit_of,
)
from deltaflux.ops.delta_rule.portable import tiles
from deltaflux.ops.delta_rule.portable.config import BLOCK, choose_config
from deltaflux.ops.delta_rule.portable.tiles import (
    add_key_products,
    chunk_tiles,
    load_factors,
    load_matrices,
    norm_factors,
)
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime import guard
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch, dense_and_aligned

_BLOCK = tl.constexpr(BLOCK)


@triton.jit
def _read(
    state: tl.tuple,
    q: Head,
    k: Head,
    token: tl.tensor,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    """S K^T and S Q^T, and the products of the keys. Making all in one loop frees each block's registers early.

    The compiler drops those that are not used.
    """
    VALUES: tl.constexpr = state[0].shape[0]
    KEYS: tl.constexpr = state[0].shape[1]
    CHUNK: tl.constexpr = token.shape[0]
    recalled, o = tl.zeros([VALUES, CHUNK], tl.float32), tl.zeros([VALUES, CHUNK], tl.float32)
    products = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for i in tl.static_range(len(state)):
        column = tl.arange(0, KEYS) + i * KEYS
        products = add_key_products(products, q, k, token, column, K, PRECISION, REVERSE)
        recalled += product(state[i], load_tile(k, token, column, K, True), PRECISION)
        o += product(state[i], load_tile(q, token, column, K, True), PRECISION)
    return (recalled, o), products


@triton.jit
def _step(
    state: tl.tuple,
    q: Head,
    k: Head,
    token: tl.tensor,
    v: tl.tensor,
    read: tl.tuple,
    chunk: tl.tuple,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """One chunk's O and Y, shaped like v [V, chunk], and the next state. In reverse: from dO to dV and Z."""
    KEYS: tl.constexpr = state[0].shape[1]
    recalled, o = read
    inverse, scores, factors = chunk
    source = product(v, scores, PRECISION) if REVERSE else v.to(tl.float32)
    source += recalled * factors.recall[None, :]
    y = product(source, inverse[0], PRECISION)
    if len(inverse) > 1:
        y += product(source, inverse[1], PRECISION)
    o = y * factors.beta[None, :] if REVERSE else o * factors.read[None, :] + product(y, scores, PRECISION)

    # Tensor cores truncate their sums, so the state itself is added last, outside the product.
    keep, change = decay_parts(factors.total)
    next_state = ()
    for i in tl.static_range(len(state)):
        column = tl.arange(0, KEYS) + i * KEYS
        update = state[i] * change + product(y * factors.write[None, :], load_tile(k, token, column, K), PRECISION)
        if REVERSE:
            update += product(v.to(tl.float32) * factors.read[None, :], load_tile(q, token, column, K), PRECISION)
        next_state += (tl.fma(state[i], keep, update),)
    return o, y, next_state


@triton.jit(do_not_specialize=(*STRIDES, "edges", *VARYING))
def triton_chunk_scan(
    q: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k: tl.tensor,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    v: tl.tensor,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    o: tl.tensor,
    final_state: tl.tensor,
    initial_state: tl.tensor,
    solved: tl.tensor,
    states: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    edges: tl.int32,
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    cu_seqlens: tl.tensor,
    g_batch: tl.int64,
    g_token: tl.int64,
    g_head: tl.int64,
    beta_batch: tl.int64,
    beta_token: tl.int64,
    beta_head: tl.int64,
    tokens: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.float32,
    K: tl.constexpr,
    V: tl.constexpr,
    L2NORM: tl.constexpr,
    BETA_RANGE: tl.constexpr,
    V_FIRST: tl.constexpr,
    K_UNIT: tl.constexpr,
    V_UNIT: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    INVERSE_PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """The tensors are those of a `Scan`."""
    PARTS: tl.constexpr = (V + VALUES - 1) // VALUES
    chain, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    sequence, head = chain // heads, chain % heads
    span = sequence_bounds(cu_seqlens, sequence, tokens)
    batch, start, length = span
    queries = strided_head(q, (q_batch, q_token, q_head), span, head // group, K_UNIT)
    keys = strided_head(k, (k_batch, k_token, k_head), span, head // group, K_UNIT)
    values = strided_head(v, (v_batch, v_token, v_head), span, head, V_UNIT)
    value, index, chunks = part * VALUES + tl.arange(0, VALUES), tl.arange(0, CHUNK), tl.cdiv(length, CHUNK)

    # The state is held as blocks of KEYS columns, which bounds the registers that each product's operands take.
    state = ()
    for i in tl.static_range((K + KEYS - 1) // KEYS):
        block = tl.zeros([VALUES, KEYS], tl.float32)
        if initial_state is not None:
            source, inside = state_pointers(initial_state, chain, value, tl.arange(0, KEYS) + i * KEYS, K, V, V_FIRST)
            block = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        state += (block,)

    # Vectors are loaded a step ahead, which hides the latency.
    if matrices is None:
        g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
        gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
        ahead = load_gates(gates, index, length)
    else:
        base = first_block(cu_seqlens, sequence, start, tokens, CHUNK) * heads + head
        ahead = load_factors(vectors, base + (tl.maximum(chunks - 1, 0) * heads if REVERSE else 0), CHUNK)
    for step in tl.range(0, chunks, num_stages=STAGES):
        chunk = chunks - 1 - step if REVERSE else step
        token = index + chunk * CHUNK
        read, products = _read(state, queries, keys, token, K, PRECISION, REVERSE)
        if matrices is None:
            decay, strength = activate_gates(gates, ahead[0], ahead[1], token < length, A_log is not None, BETA_RANGE)
            ahead = load_gates(gates, token + CHUNK, length)
            norms = norm_factors(queries, products[0], token, scale, K, KEYS, L2NORM)
            PRECISE: tl.constexpr = k.dtype.element_ty == tl.float32
            prepared = chunk_tiles(products, norms, decay, strength, PRECISE, INVERSE_PRECISION, REVERSE)
        else:
            inverse, scores = load_matrices(matrices, base + chunk * heads, CHUNK)
            prepared = inverse, scores, ahead
            following = tl.maximum(chunk - 1, 0) if REVERSE else tl.minimum(chunk + 1, chunks - 1)
            ahead = load_factors(vectors, base + following * heads, CHUNK)
            boundary = (chunk + REVERSE) * CHUNK
            saved = saved_slot(edges, sequence, span, tokens, boundary, _BLOCK)
            if (saved >= 0) & ((boundary % _BLOCK == 0) | (step == 0)):
                for i in tl.static_range(len(state)):
                    key = tl.arange(0, KEYS) + i * KEYS
                    store_tile(saved_state(states, saved, heads, head, K, V), value, key, state[i], K)
        tile = load_tile(values, token, value, V, True)
        output, y, state = _step(state, queries, keys, token, tile, read, prepared, K, PRECISION, REVERSE)
        store_tile(dense_head(o, (tokens, heads), span, head, V), token, value, output, V, True)
        if solved is not None:
            store_tile(dense_head(solved, (tokens, heads), span, head, V), token, value, y, V, True)
    if final_state is not None:
        for i in tl.static_range(len(state)):
            target, inside = state_pointers(final_state, chain, value, tl.arange(0, KEYS) + i * KEYS, K, V, V_FIRST)
            tl.store(target, state[i].to(final_state.dtype.element_ty), mask=inside)


def plan_scan(problem: Problem, scan: Scan, gpu: Gpu) -> list[Launch]:
    _, _, heads, values = problem.v.shape
    config = choose_config(problem, gpu, training=scan.states is not None)
    preparation = [] if scan.states is None else [tiles.plan(problem, config, scan.reverse)]
    inputs = (*strided_rows(problem.q), *strided_rows(problem.k), *strided_rows(scan.v))
    tensors = (scan.o, scan.final_state, dense_and_aligned(scan.initial_state), scan.solved, scan.states)
    prepared = preparation[0].scratch if preparation else (None, None)
    launch = Launch(
        triton_chunk_scan,
        programs=problem.sequences * heads * -(-values // config.values),
        arguments=(*inputs, *tensors, *prepared, scan.edges, *gate_arguments(problem)),
        constants=(*shared_constants(problem), unit_of(problem.k), unit_of(scan.v), *config[:-1], scan.reverse),
        warps=config.warps,
        stages=config.stages,
    )
    return [*([] if scan.reverse else guard.plan(problem.cu_seqlens, scan.o, overlap=False)), *preparation, launch]


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu) -> list[Launch]:
    return plan_scan(problem, Scan(problem.v, o, problem.initial_state, final_state), gpu)


plans = plan
