"""Decode with drafts or a cache: the recurrent kernel, with a log before it and a choice of where its steps go."""

import triton
import triton.language as tl

from deltaflux.device.gates import head_gates
from deltaflux.device.pools import find_route
from deltaflux.device.sequences import sequence_bounds
from deltaflux.ops.delta_rule import log
from deltaflux.ops.delta_rule.kernel_arguments import gate_arguments, shared_constants
from deltaflux.ops.delta_rule.portable.log import append, catch_up, find_ring, sizes, unpack, write_mark
from deltaflux.ops.delta_rule.portable.recurrent import NAMES
from deltaflux.ops.delta_rule.portable.tokens import (
    POOL_AXES,
    Config,
    find_tokens,
    in_order,
    is_dense,
    load_state,
    load_token,
    row_arguments,
    state_arguments,
    step,
    store_state,
    tile_indices,
    tile_pointers,
    warp_configs,
)
from deltaflux.ops.delta_rule.speculation import Step
from deltaflux.ops.drafts.portable import (
    BAD_STATE_SLOTS,
    DRAFT_NAMES,
    assert_drafts,
    draft_arguments,
    first_slot,
    parent_of,
    path_to,
    step_slot,
)
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.guard import guard_packed
from deltaflux.runtime.launch import Launch, is_aligned
from deltaflux.runtime.pools import slot_arguments
from deltaflux.runtime.sequences import LONG_SEQUENCE

_PERIOD, _LONG_SEQUENCE = tl.constexpr(log.PERIOD), tl.constexpr(LONG_SEQUENCE)


@triton.jit(do_not_specialize=(*NAMES, *(f"steps{axis}" for axis in POOL_AXES), *DRAFT_NAMES))
def triton_drafts(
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
    steps: tl.tensor,
    steps_slot: tl.int64,
    steps_head: tl.int64,
    steps_value: tl.int64,
    steps_key: tl.int64,
    reads: tl.tensor,
    read_stride: tl.int64,
    writes: tl.tensor,
    write_stride: tl.int64,
    fresh: tl.tensor,
    padding: tl.int64,
    pool_size: tl.int64,
    parents: tl.tensor,
    parent_stride: tl.int64,
    step_slots: tl.tensor,
    step_stride: tl.int64,
    counts: tl.tensor,
    width: tl.int32,
    step_padding: tl.int64,
    step_pool: tl.int64,
    logged_keys: tl.tensor,
    updates: tl.tensor,
    decays: tl.tensor,
    marks: tl.tensor,
    paths: tl.tensor,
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
    scale: tl.float32,
    K: tl.constexpr,
    V: tl.constexpr,
    L2NORM: tl.constexpr,
    BETA_RANGE: tl.constexpr,
    V_FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DRAFTING: tl.constexpr,
    SIZES: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED_ROWS: tl.constexpr,
    DENSE_STATE: tl.constexpr,
    DENSE_STEPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Without DRAFTING, a sequence has at most one token, which is pending at once or written with the rest."""
    PARTS: tl.constexpr = (V + TILE[1] - 1) // TILE[1]
    chain, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    sequence, head = chain // HEADS, chain % HEADS
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
    route = find_route((reads, read_stride, writes, write_stride, fresh, padding, pool_size), sequence)
    drafts = (parents, parent_stride, step_slots, step_stride, counts, width, step_padding, step_pool)
    count, live = length if DRAFTING else 1 if cu_seqlens is None else tl.minimum(length, 1), ~route.padding

    gates = head_gates(
        g, beta, A_log, dt_bias, (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head), batch, start, head
    )
    queries, keys = (q, q_batch, q_token, q_head, q_column), (k, k_batch, k_token, k_head, k_column)
    values, span = (v, v_batch, v_token, v_head, v_column), (batch, start, count)
    x = find_tokens(queries, keys, values, gates, span, (head // GROUP, head), tile_indices(part, TILE))
    outputs = o + batch * o_batch + start * o_token + head * o_head + x.value * o_column
    following = load_token(x, 0, K, V, ALIGNED_ROWS)

    pool, source = (state, state_slot, state_head, state_value, state_key), first_slot(drafts, sequence, route)
    if marks is not None:
        ring = find_ring((logged_keys, updates, decays, marks), route.target, head, part, SIZES, TILE)
        oldest, pending, _drafted = unpack(tl.load(ring.marks, mask=source >= 0, other=0))
    tile = load_state(tile_pointers(pool, source, head, part, K, V, V_FIRST, DENSE_STATE, TILE), TILE)
    if marks is not None:
        tile = catch_up(tile, ring, oldest, pending, SIZES, 5 if V_FIRST or DRAFTING else 8)
        due = (pending + (0 if DRAFTING else count) >= _PERIOD) | (source < 0)
        if DRAFTING and due:
            store_state(tile_pointers(pool, route.target, head, part, K, V, V_FIRST, DENSE_STATE, TILE), tile)
            oldest, pending = (oldest + pending) % SIZES[2], 0

    first, reached, path = tile, -1, tl.zeros([], tl.int64)  # The tile is the state after the token `reached`.
    for token in range(count):
        loaded = following
        if DRAFTING:
            following = load_token(x, token + 1, K, V, ALIGNED_ROWS)
        if parents is not None and parent_of(drafts, sequence, token) != reached:
            reached = parent_of(drafts, sequence, token)
            tile, path = first, path_to(drafts, sequence, reached)
            for earlier in range(token):
                if path >> earlier & 1:
                    again = load_token(x, earlier, K, V, ALIGNED_ROWS)
                    tile = step(tile, again, gates, scale, L2NORM, A_log is not None, BETA_RANGE)[0]
        new, o_t, u, decay = step(tile, loaded, gates, scale, L2NORM, A_log is not None, BETA_RANGE)
        tl.store(outputs + token * o_token, tl.where(live, o_t, 0.0), mask=x.value < V)
        if step_slots is not None:
            slot = tl.where(live, step_slot(drafts, sequence, token), -1)
            kept = (steps, steps_slot, steps_head, steps_value, steps_key)
            store_state(tile_pointers(kept, slot, head, part, K, V, V_FIRST, DENSE_STEPS, TILE), new)
        own = path | tl.full([], 1, tl.int64) << token
        if marks is not None:
            fits = live & (token < WIDTH if DRAFTING else ~due)
            leads = fits & (part == 0)
            writers = (leads & (head % GROUP == 0), fits, leads)
            append(ring, oldest + pending + token, (loaded[1], u, decay), writers, SIZES)
            if DRAFTING:
                tl.store(paths + route.target * WIDTH + token, own, mask=leads & (head == 0))
        if parents is None:
            tile, path = new, own
        else:  # Unless the next token follows this one, it is likely to be a sibling.
            moves = parent_of(drafts, sequence, token + 1) == token
            tile, path, reached = (
                tl.where(moves, new, tile),
                tl.where(moves, own, path),
                tl.where(moves, token, reached),
            )

    if marks is not None:
        if DRAFTING:
            write_mark(ring, part, (oldest, pending, tl.minimum(count, WIDTH)), live, V)
        else:
            write_mark(ring, part, (oldest, tl.where(due, 0, pending + count), 0), live, V)
            if due:
                store_state(tile_pointers(pool, route.target, head, part, K, V, V_FIRST, DENSE_STATE, TILE), tile)
    if DRAFTING and (head == 0) & (part == 0):
        assert_drafts(drafts, sequence, route, length)
    if reads is not None:
        tl.device_assert(route.valid, BAD_STATE_SLOTS)
    if cu_seqlens is not None:
        guard_packed(cu_seqlens, sequences, tokens, o, (o_token, o_head, o_column), HEADS, V)
        if not DRAFTING:
            tl.device_assert(length <= 1, _LONG_SEQUENCE)


def _launch(problem: Step, config: Config, gpu: Gpu) -> Launch:
    rule, drafts, kept = problem
    (o, _), keys, v_first = rule.new_outputs(), rule.k.shape[3], rule.state_v_first
    steps = drafts.pool(rule.pool)
    *gates, heads, group, scale = gate_arguments(rule)
    ring = (None, 0) if kept is None else (sizes(kept), kept.width)
    layouts = (is_aligned(rule.q) and is_aligned(rule.k), is_dense(rule.pool), is_dense(steps), config.tile(keys))
    # Left alone, ptxas takes so many registers for a chain's loop that a third fewer programs run at once.
    capped = problem.drafting and drafts.parents is None and steps is None and all(layouts[:2]) and not gpu.amd
    return Launch(
        triton_drafts,
        programs=rule.sequences * o.shape[2] * -(-o.shape[3] // config.values),
        arguments=(
            *(*row_arguments(rule, o), *state_arguments(rule.pool, v_first), *state_arguments(steps, v_first)),
            *(*slot_arguments(rule.slots, len(rule.pool)), *draft_arguments(drafts, problem.bounds)),
            *(*(kept or (None,) * 5), rule.sequences, *gates, scale),
        ),
        constants=(*shared_constants(rule), heads, group, problem.drafting, *ring, *layouts),
        warps=config.warps,
        asserts=True,
        fused=not rule.batch_invariant,
        registers=168 if capped else None,
    )


def plan(problem: Step, gpu: Gpu) -> list[Launch]:
    """A program must be one warp: its threads would otherwise need a barrier between reading and writing its mark."""
    rule, keys = problem.rule, problem.rule.k.shape[3]
    configs = warp_configs(keys, rule.state_v_first)
    if rule.batch_invariant:
        configs = configs[-1:]
    elif not problem.drafting and keys <= 128 and is_dense(rule.pool):
        # One token leaves room for more rows, and so more loads in flight.
        configs = [configs[0], configs[0]._replace(values=32, least_rows=200)]
    return [_launch(problem, config, gpu) for config in in_order(configs, rule, gpu.processors)]
