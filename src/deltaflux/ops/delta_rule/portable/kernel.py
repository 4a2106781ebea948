"""The chunked scan, forward or in reverse, over the tiles that `tiles` has prepared.

A program carries some value columns of one head's state through one sequence, or through a piece of it.
"""

import triton
import triton.language as tl

from deltaflux.device.pools import find_route, next_checkpoint, slot_pointers
from deltaflux.device.rows import Head, dense_head, load_tile, store_tile, strided_head
from deltaflux.device.segments import cuts_of, piece_bounds, sequence_of
from deltaflux.device.sequences import first_block
from deltaflux.ops.delta_rule.kernel_arguments import POOL_VARYING, STRIDES
from deltaflux.ops.delta_rule.portable.compose import MAP, OPENING, STATE, cut_rows
from deltaflux.ops.delta_rule.portable.prepared import count_factors, matrix_rows
from deltaflux.ops.delta_rule.portable.steps import Rows, Saving, carry

_COUNTS = ("edges", "sequences", "cuts", "spacing", "longest", "tokens", "heads", "group")


@triton.jit
def _load_slot(
    place: tl.tuple, value: tl.tensor, K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr, V_FIRST: tl.constexpr
) -> tl.tuple:
    """`place` is the first four arguments of `slot_pointers`. Without states, the state is zero."""
    state = ()
    for first in tl.static_range(0, K, KEYS):
        block = tl.zeros([value.shape[0], KEYS], tl.float32)
        if place[0] is not None:
            source, inside = slot_pointers(*place, value, tl.arange(0, KEYS) + first, K, V, V_FIRST)
            block = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        state += (block,)
    return state


@triton.jit
def _store_slot(
    place: tl.tuple, value: tl.tensor, state: tl.tuple, K: tl.constexpr, V: tl.constexpr, V_FIRST: tl.constexpr
) -> None:
    KEYS: tl.constexpr = state[0].shape[1]
    for i in tl.static_range(len(state)):
        target, inside = slot_pointers(*place, value, tl.arange(0, KEYS) + i * KEYS, K, V, V_FIRST)
        tl.store(target, state[i].to(target.dtype.element_ty), mask=inside)


@triton.jit
def _load_state(rows: Head, value: tl.tensor, K: tl.constexpr, KEYS: tl.constexpr) -> tl.tuple:
    state = ()
    for first in tl.static_range(0, K, KEYS):
        state += (load_tile(rows, value, tl.arange(0, KEYS) + first, K),)
    return state


@triton.jit
def _store_state(rows: Head, value: tl.tensor, state: tl.tuple, K: tl.constexpr) -> None:
    KEYS: tl.constexpr = state[0].shape[1]
    for i in tl.static_range(len(state)):
        store_tile(rows, value, tl.arange(0, KEYS) + i * KEYS, state[i], K)


@triton.jit
def _with_identity(state: tl.tuple, row: tl.tensor) -> tl.tuple:
    KEYS: tl.constexpr = state[0].shape[1]
    marked = ()
    for i in tl.static_range(len(state)):
        marked += (tl.where(row[:, None] == tl.arange(0, KEYS)[None, :] + i * KEYS, 1.0, state[i]),)
    return marked


@triton.jit(do_not_specialize=(*STRIDES, *POOL_VARYING, *_COUNTS, "cu_seqlens"))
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
    solved: tl.tensor,
    states: tl.tensor,
    carried: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    final_state: tl.tensor,
    initial_state: tl.tensor,
    state_stride: tl.int64,
    checkpoints: tl.tensor,
    checkpoint_stride: tl.int64,
    reads: tl.tensor,
    read_stride: tl.int64,
    writes: tl.tensor,
    write_stride: tl.int64,
    fresh: tl.tensor,
    padding: tl.int64,
    pool_size: tl.int64,
    stop_tokens: tl.tensor,
    stop_slots: tl.tensor,
    stop_count: tl.int32,
    stop_rows: tl.int64,
    cu_seqlens: tl.tensor,
    edges: tl.int32,
    sequences: tl.int32,
    cuts: tl.int32,
    spacing: tl.int32,
    longest: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    V_FIRST: tl.constexpr,
    K_UNIT: tl.constexpr,
    V_UNIT: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    COPIES: tl.constexpr,
    FORMAT: tl.constexpr,
    INVERSE_FORMAT: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """With `o`, programs run the piece after each cut and then the opening piece of each sequence.

    Without it they summarise the piece that leads to each cut, as `compose` explains. Its map is the result from the
    identity with v = 0, so it is further value columns, beyond the end of v.
    """
    SUMMARY: tl.constexpr = o is None
    SLICES: tl.constexpr = (V + VALUES - 1) // VALUES
    PARTS: tl.constexpr = SLICES + SUMMARY * ((K + VALUES - 1) // VALUES)
    unit, head, part = tl.program_id(0) // PARTS // heads, tl.program_id(0) // PARTS % heads, tl.program_id(0) % PARTS
    sequence = unit - cuts
    if unit < cuts:
        sequence = sequence_of(cu_seqlens, unit + 1, spacing, sequences, tokens)
    own = cuts_of(cu_seqlens, sequence, tokens, spacing, longest)
    route = find_route((reads, read_stride, writes, write_stride, fresh, padding, pool_size), sequence)
    rank, opening = unit + 1 - own.first, own.count if REVERSE else 0
    piece = tl.where(unit < cuts, rank + (SUMMARY == REVERSE), opening)
    if route.padding | ((unit < cuts) & ((rank < 0) | (rank >= own.count))) | ((part >= SLICES) & (piece == opening)):
        return
    span, sizes, value = own.span, (tokens, heads), part * VALUES + tl.arange(0, VALUES)

    # A pool's slot may be overwritten before the opening piece starts, so the summary keeps a copy of its state.
    slot = tl.where(piece == opening, route.source, -1)
    cut = tl.where(unit < cuts, unit, own.first - 1 + REVERSE * (own.count - 1)), heads, head
    if SUMMARY:
        state = _load_slot((initial_state, state_stride, slot, head), value, K, V, KEYS, V_FIRST)
        if piece == opening:
            _store_state(cut_rows(carried, cut, OPENING, K, V), value, state, K)
        state = _with_identity(state, value - SLICES * VALUES)
    elif own.count > 0:
        state = _load_state(cut_rows(carried, cut, tl.where(unit < cuts, STATE, OPENING), K, V), value, K, KEYS)
    else:
        state = _load_slot((initial_state, state_stride, slot, head), value, K, V, KEYS, V_FIRST)

    rows = Rows(
        strided_head(q, (q_batch, q_token, q_head), span, head // group, K_UNIT),
        strided_head(k, (k_batch, k_token, k_head), span, head // group, K_UNIT),
        strided_head(v, (v_batch, v_token, v_head), span, head, V_UNIT),
        matrix_rows(matrices, sizes, span, head, part % COPIES, CHUNK, COPIES, FORMAT, INVERSE_FORMAT),
        None if o is None else dense_head(o, sizes, span, head, V),
        None if solved is None else dense_head(solved, sizes, span, head, V),
    )
    SIZE: tl.constexpr = count_factors(CHUNK, k.dtype.element_ty, FORMAT, REVERSE)
    number = first_block(cu_seqlens, sequence, span[1], tokens, CHUNK).to(tl.int64) * heads + head
    vectors = factors + number * SIZE, heads.to(tl.int64) * SIZE
    saving = None if states is None else Saving(states, edges, sequence, span, tokens, heads, head)
    begin, end = piece_bounds(own, piece)
    if checkpoints is None:
        state = carry(
            state,
            rows,
            vectors,
            saving,
            value,
            begin,
            end,
            K,
            V,
            CHUNK,
            STAGES,
            RELOAD,
            FORMAT,
            INVERSE_FORMAT,
            REVERSE,
        )
    else:
        while begin < end:
            stop = next_checkpoint((stop_tokens, stop_slots, stop_count, stop_rows), sequence, 0, begin)
            until = tl.minimum(stop.token, end)
            state = carry(
                state,
                rows,
                vectors,
                saving,
                value,
                begin,
                until,
                K,
                V,
                CHUNK,
                STAGES,
                RELOAD,
                FORMAT,
                INVERSE_FORMAT,
                REVERSE,
            )
            if stop.token <= end:
                _store_slot((checkpoints, checkpoint_stride, stop.row, head), value, state, K, V, V_FIRST)
            begin = until

    if SUMMARY:
        target = cut_rows(carried, cut, tl.where(part < SLICES, STATE, MAP), K, V)
        _store_state(target, value - tl.where(part < SLICES, 0, SLICES * VALUES), state, K)
    elif final_state is not None:  # noqa: SIM102
        if piece == own.count - opening:
            _store_slot((final_state, state_stride, route.target, head), value, state, K, V, V_FIRST)
