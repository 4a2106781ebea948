"""The rule token by token: one kernel for the recurrent form, for decode and for short prefills."""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import head_gates
from deltaflux.device.pools import find_route
from deltaflux.device.sequences import sequence_bounds
from deltaflux.ops.delta_rule.kernel_arguments import VARYING, gate_arguments, shared_constants
from deltaflux.ops.delta_rule.portable.tokens import (
    POOL_AXES,
    ROW_NAMES,
    Config,
    find_tokens,
    in_order,
    is_dense,
    load_state,
    load_token,
    padded_keys,
    row_arguments,
    state_arguments,
    step,
    store_state,
    tile_indices,
    tile_pointers,
    warp_configs,
)
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.guard import SLOT_NAMES, guard_packed
from deltaflux.runtime.launch import Launch, is_aligned
from deltaflux.runtime.pools import slot_arguments
from deltaflux.runtime.sequences import BAD_SLOTS, LONG_SEQUENCE

_BAD_SLOTS, _LONG_SEQUENCE = tl.constexpr(BAD_SLOTS), tl.constexpr(LONG_SEQUENCE)
NAMES = (*ROW_NAMES, *(f"state{axis}" for axis in POOL_AXES), *SLOT_NAMES, "sequences", *VARYING)
"""The arguments that must not be compiled in."""


@triton.jit(do_not_specialize=NAMES)
def triton_recurrent(
    q: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    q_column: tl.int64,
    k: tl.tensor,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    k_column: tl.int64,
    v: tl.tensor,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    v_column: tl.int64,
    o: tl.tensor,
    o_batch: tl.int64,
    o_token: tl.int64,
    o_head: tl.int64,
    o_column: tl.int64,
    state: tl.tensor,
    state_slot: tl.int64,
    state_head: tl.int64,
    state_value: tl.int64,
    state_key: tl.int64,
    final_state: tl.tensor,
    reads: tl.tensor,
    read_stride: tl.int64,
    writes: tl.tensor,
    write_stride: tl.int64,
    fresh: tl.tensor,
    padding: tl.int64,
    pool_size: tl.int64,
    sequences: tl.int32,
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
    DECODE: tl.constexpr,
    IN_PLACE: tl.constexpr,
    ALIGNED_ROWS: tl.constexpr,
    DENSE_STATE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """With DECODE a sequence has at most one token."""
    PARTS: tl.constexpr = (V + TILE[1] - 1) // TILE[1]
    chain, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    sequence, head = chain // heads, chain % heads
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
    route = find_route((reads, read_stride, writes, write_stride, fresh, padding, pool_size), sequence)
    steps = 1 if DECODE and cu_seqlens is None else length

    g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
    gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
    queries, keys = (q, q_batch, q_token, q_head, q_column), (k, k_batch, k_token, k_head, k_column)
    values, span = (v, v_batch, v_token, v_head, v_column), (batch, start, steps)
    x = find_tokens(queries, keys, values, gates, span, (head // group, head), tile_indices(part, TILE))
    outputs = o + batch * o_batch + start * o_token + head * o_head + x.value * o_column

    pool, tile = (state, state_slot, state_head, state_value, state_key), tl.zeros(TILE, tl.float32)
    idle = IN_PLACE and (steps == 0) & (route.source == route.target)
    source, target = tl.where(idle, -1, route.source), tl.where(idle, -1, route.target)
    if state is not None:
        tile = load_state(tile_pointers(pool, source, head, part, K, V, V_FIRST, DENSE_STATE, TILE), TILE)

    following = load_token(x, 0, K, V, ALIGNED_ROWS)  # Each token is loaded while the one before it is computed.
    for token in range(steps):
        loaded = following
        if not DECODE:
            following = load_token(x, token + 1, K, V, ALIGNED_ROWS)
        tile, o_t, _u, _g = step(tile, loaded, gates, scale, L2NORM, A_log is not None, BETA_RANGE)
        tl.store(outputs + token * o_token, tl.where(route.padding, 0.0, o_t), mask=x.value < V)

    if IN_PLACE:
        store_state(tile_pointers(pool, target, head, part, K, V, V_FIRST, DENSE_STATE, TILE), tile)
    elif final_state is not None:
        own = (final_state, K * V, 0, K if V_FIRST else 1, 1 if V_FIRST else V)
        store_state(tile_pointers(own, chain.to(tl.int64), 0, part, K, V, V_FIRST, False, TILE), tile)
    # Assertions branch, so they come last, where they hold up no load.
    if reads is not None:
        tl.device_assert(route.valid, _BAD_SLOTS)
    if cu_seqlens is not None:
        guard_packed(cu_seqlens, sequences, tokens, o, (o_token, o_head, o_column), heads, V)
        if DECODE:
            tl.device_assert(length <= 1, _LONG_SEQUENCE)


def configs(problem: Problem) -> list[Config]:
    """From small batches to large. Measured on an H100.

    Decode is bound by memory and wants long runs of it. With more tokens, shuffles and barriers count most.
    """
    keys, by_warps = padded_keys(problem.k.shape[3]), warp_configs(problem.k.shape[3], problem.state_v_first)
    if problem.batch_invariant:
        return by_warps[-1:]
    if problem.form != "decode":
        return by_warps
    if problem.state_v_first:
        return [Config(min(keys, 64), 16, 4)]
    return [Config(keys, 32, 4), Config(keys, 64, 8 if keys > 128 else 4, least_rows=1536)]


def _launch(problem: Problem, o: Tensor, final_state: Tensor | None, config: Config) -> Launch:
    state, (_, _, heads, values) = problem.initial_state, o.shape
    layouts = (is_aligned(problem.q) and is_aligned(problem.k), is_dense(state), config.tile(problem.k.shape[3]))
    return Launch(
        triton_recurrent,
        programs=problem.sequences * heads * -(-values // config.values),
        arguments=(
            *(*row_arguments(problem, o), *state_arguments(state, problem.state_v_first), final_state),
            *slot_arguments(problem.slots, 0 if state is None else len(state)),
            *(problem.sequences, *gate_arguments(problem)),
        ),
        constants=(*shared_constants(problem), problem.form == "decode", problem.in_place, *layouts),
        warps=config.warps,
        asserts=True,
        fused=not problem.batch_invariant,
    )


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu) -> list[Launch]:
    return [_launch(problem, o, final_state, in_order(configs(problem), problem, gpu.processors)[0])]


def plans(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu) -> list[Launch]:
    return [_launch(problem, o, final_state, config) for config in configs(problem)]
