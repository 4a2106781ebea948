"""The gradients of q and k, and the parts of those of the gates, from what the two scans left. No program waits.

Within a block of tokens, with S its first state, D the gradient of its last, and the other names of docs/kernels.md:

    F = lower part of decay beta_j dO_i . Y_j            E = -strictly lower part of decay beta_i beta_j Z_i . Y_j
    dQ = e dO S + F K                                     dK = f beta Y D - e beta Z S + F^T Q + (E + E^T) K

`pairs` makes F and E. dg_t sums every path that crosses token t, and nothing else, so it has no terms that cancel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import through_norm
from deltaflux.device.products import accumulate
from deltaflux.device.rows import Head, dense_head, load_tile, store_tile, strided_head
from deltaflux.device.sequences import locate_block
from deltaflux.device.states import saved_slot
from deltaflux.ops.delta_rule.kernel_arguments import (
    STRIDES,
    gate_arguments,
    shared_constants,
    strided_rows,
    unit_of,
)
from deltaflux.ops.delta_rule.portable import pairs
from deltaflux.ops.delta_rule.portable.config import BLOCK, choose_gradient_config, working_dtype
from deltaflux.ops.delta_rule.portable.prepared import saved_rows
from deltaflux.ops.delta_rule.problem import GateParts, Problem, Scan
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch, dense_and_aligned
from deltaflux.runtime.sequences import count_blocks

_BLOCK = tl.constexpr(BLOCK)
_KINDS = pairs.DECAY + 1  # Each block of key columns has a term of dg for each vector up to this one.
_COUNTS = ("sequences", "state_edges", "gradient_edges", "tokens", "heads", "group")


class _Block(NamedTuple):
    """Of one key head. Rows start at the block's first token, and in the first value head where there are several."""

    q: Head
    k: Head
    grad_o: Head
    grad_o_head: tl.tensor  # The stride to the next value head.
    y: Head
    z: Head
    state: Head  # These two have a row for each key column.
    grad_state: Head
    ends: tl.tuple  # None, or whether the block is its whole sequence, and then the caller's own S and D.
    matrices: tl.tensor
    vectors: tl.tensor
    g_parts: tl.tensor
    group: tl.tensor


@triton.jit
def _moved(rows: Head, offset: tl.tensor) -> Head:
    return Head(rows.first + offset, rows.stride, rows.length)


@triton.jit
def _add_local(
    total: tl.tensor,
    matrix: tl.tensor,
    x: Head,
    key: tl.tensor,
    K: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Add a matrix of `pairs`, or its transpose, times some columns of q or k."""
    token, rows = tl.arange(0, _BLOCK), Head(matrix, _BLOCK, _BLOCK)
    for first in range(0, _BLOCK, STEP):
        inner = tl.arange(0, STEP) + first
        left = load_tile(rows, inner, token, _BLOCK, True) if TRANSPOSED else load_tile(rows, token, inner, _BLOCK)
        total = accumulate(total, left, load_tile(x, inner, key, K), PRECISION)
    return total


@triton.jit
def _times_state(
    x: Head, state: Head, key: tl.tensor, V: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([_BLOCK, key.shape[0]], tl.float32)
    for first in range(0, V, STEP):
        value = tl.arange(0, STEP) + first
        left = load_tile(x, tl.arange(0, _BLOCK), value, V)
        total = accumulate(total, left, load_tile(state, key, value, V, True), PRECISION)
    return total


@triton.jit
def _kept(state: Head, gradient: Head, key: tl.tensor, V: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The sum of S times D over some key columns."""
    total = 0.0
    for first in range(0, V, STEP):
        value = tl.arange(0, STEP) + first
        rows = load_tile(state, key, value, V).to(tl.float32)
        total += tl.sum(rows * load_tile(gradient, key, value, V).to(tl.float32))
    return total


@triton.jit
def _gradient(
    x: _Block,
    target: Head,
    K: tl.constexpr,
    V: tl.constexpr,
    L2NORM: tl.constexpr,
    TERMS: tl.constexpr,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
    FOR_K: tl.constexpr,
) -> None:
    """Store dq or dk, and its terms of dg."""
    token, own, along = tl.arange(0, _BLOCK), x.k if FOR_K else x.q, tl.zeros([_BLOCK], tl.float32)
    norm = tl.load(x.vectors + (pairs.KEY if FOR_K else pairs.QUERY) * _BLOCK + token)
    for first in tl.range(0, K, KEYS, disable_licm=True):
        key, gradient = tl.arange(0, KEYS) + first, tl.zeros([_BLOCK, KEYS], tl.float32)
        shares = x.g_parts + (1 + first // KEYS * _KINDS) * _BLOCK
        if not FOR_K:
            for head in range(x.group):
                kept = _kept(_moved(x.state, head * K * V), _moved(x.grad_state, head * K * V), key, V, STEP)
                if x.ends is not None:  # noqa: SIM102
                    if x.ends[0]:  # This one sum is then most of every dg, and it can cancel, so it is not rounded.
                        kept = _kept(_moved(x.ends[1], head * K * V), _moved(x.ends[2], head * K * V), key, V, 16)
                kept *= tl.load(x.vectors + (head * pairs.VECTORS + pairs.DECAY) * _BLOCK)
                tl.store(shares + (head * TERMS + pairs.DECAY) * _BLOCK + token, kept)
        gradient = _add_local(gradient, x.matrices + FOR_K * _BLOCK * _BLOCK, x.k, key, K, STEP, PRECISION, False)
        if FOR_K:
            gradient = _add_local(gradient, x.matrices, x.q, key, K, STEP, PRECISION, True)
        rows = load_tile(own, token, key, K)
        for term in tl.static_range(FOR_K, 1 + 2 * FOR_K):
            for head in tl.range(x.group, disable_licm=True):
                factor = tl.load(x.vectors + (head * pairs.VECTORS + term) * _BLOCK + token)
                left = _moved((x.grad_o, x.z, x.y)[term], head * (x.grad_o_head, V, V)[term])
                state = _moved((x.state, x.state, x.grad_state)[term], head * K * V)
                part = _times_state(left, state, key, V, STEP, PRECISION)
                gradient += part * factor[:, None]
                # A write crosses the tokens after it, and a read those up to its own.
                paths = tl.sum(part * rows, 1) * factor
                share = shares + (head * TERMS + term) * _BLOCK
                if term == pairs.WRITE:
                    tl.store(share + (token + 1) % _BLOCK, tl.where(token < _BLOCK - 1, tl.cumsum(paths), 0.0))
                else:
                    tl.store(share + token, tl.cumsum(paths, reverse=True))
        if L2NORM:
            along += tl.sum(gradient * rows, 1)
            if K <= KEYS:
                gradient = through_norm(gradient, rows, along[:, None], norm[:, None])
        store_tile(target, token, key, gradient, K)
    if L2NORM and K > KEYS:
        tl.debug_barrier()
        _project(target, own, token, along, norm, K, KEYS)


@triton.jit
def _project(
    target: Head, x: Head, token: tl.tensor, along: tl.tensor, factor: tl.tensor, K: tl.constexpr, KEYS: tl.constexpr
) -> None:
    """Take stored gradients through the norm, now that whole rows are kntoken."""
    for first in range(0, K, KEYS):
        columns = tl.arange(0, KEYS) + first
        stored, rows = load_tile(target, token, columns, K), load_tile(x, token, columns, K)
        tl.debug_barrier()  # Several threads may hold an element, and all must read it before one writes.
        store_tile(target, token, columns, through_norm(stored, rows, along[:, None], factor[:, None]), K)


@triton.jit(do_not_specialize=(*STRIDES, *_COUNTS, "cu_seqlens"))
def triton_chunk_gradients(
    q: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k: tl.tensor,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    grad_o: tl.tensor,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    y: tl.tensor,
    z: tl.tensor,
    matrices: tl.tensor,
    vectors: tl.tensor,
    g_parts: tl.tensor,
    states: tl.tensor,
    grad_states: tl.tensor,
    initial_state: tl.tensor,
    grad_final_state: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    state_edges: tl.int32,
    gradient_edges: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    L2NORM: tl.constexpr,
    K_UNIT: tl.constexpr,
    V_UNIT: tl.constexpr,
    TERMS: tl.constexpr,
    KEYS: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program makes dq or dk for one block of one key head, and sums over its value heads."""
    for_k, number, key_heads = tl.program_id(0) % 2, tl.program_id(0) // 2, heads // group
    block, key_head = number // key_heads, number % key_heads
    sequence, batch, start, length, first = locate_block(cu_seqlens, block, sequences, tokens, _BLOCK)
    if first >= length:
        return
    state_slot = saved_slot(state_edges, sequence, (batch, start, length), tokens, first, _BLOCK)
    gradient_slot = saved_slot(gradient_edges, sequence, (batch, start, length), tokens, first + _BLOCK, _BLOCK)
    span, sizes, head = (batch, start + first, length - first), (tokens, heads), key_head * group
    place = block.to(tl.int64) * heads + head
    ends = None
    if initial_state is not None:  # The two have one layout, and either does for the sum of their products.
        entering = saved_rows(initial_state, sequence, heads, head, K, V)
        ends = length <= _BLOCK, entering, saved_rows(grad_final_state, sequence, heads, head, K, V)
    x = _Block(
        strided_head(q, (q_batch, q_token, q_head), span, key_head, K_UNIT),
        strided_head(k, (k_batch, k_token, k_head), span, key_head, K_UNIT),
        strided_head(grad_o, (v_batch, v_token, v_head), span, head, V_UNIT),
        v_head * V_UNIT,
        dense_head(y, sizes, span, head, V),
        dense_head(z, sizes, span, head, V),
        saved_rows(states, state_slot, heads, head, K, V),
        saved_rows(grad_states, gradient_slot, heads, head, K, V),
        ends,
        matrices + number.to(tl.int64) * (2 * _BLOCK * _BLOCK),
        vectors + place * (pairs.VECTORS * _BLOCK),
        g_parts + place * (TERMS * _BLOCK),
        group,
    )
    if for_k:
        _gradient(
            x, dense_head(grad_k, (tokens, key_heads), span, key_head, K), K, V, L2NORM, TERMS, KEYS, STEP, PRECISION, 1
        )
    else:
        _gradient(
            x, dense_head(grad_q, (tokens, key_heads), span, key_head, K), K, V, L2NORM, TERMS, KEYS, STEP, PRECISION, 0
        )


def _new_vectors(problem: Problem, count: int) -> Tensor:
    batch, tokens, heads, _ = problem.v.shape
    blocks = count_blocks(problem.cu_seqlens, batch, tokens, BLOCK)
    return problem.v.new_empty(blocks, heads, count, BLOCK, dtype=torch.float32)


def new_parts(problem: Problem, gpu: Gpu) -> GateParts:
    terms = 1 + _KINDS.value * -(-problem.k.shape[3] // choose_gradient_config(problem, gpu).keys)
    return GateParts(_new_vectors(problem, terms), _new_vectors(problem, 1))


def plan(
    problem: Problem, forward: Scan, reverse: Scan, targets: Sequence[Tensor], parts: GateParts, gpu: Gpu
) -> list[Launch]:
    """`targets` are dq and dk."""
    (_, tokens, key_heads, _), (blocks, heads, terms, _) = problem.k.shape, parts.g.shape
    config, vectors = choose_gradient_config(problem, gpu), _new_vectors(problem, pairs.VECTORS.value)
    matrices = problem.v.new_empty(blocks, key_heads, 2, BLOCK, BLOCK, dtype=working_dtype(problem))
    inputs = (*strided_rows(problem.q), *strided_rows(problem.k), *strided_rows(reverse.v))
    shared, units = (
        (*inputs, forward.solved, reverse.solved, matrices, vectors, parts.g),
        (unit_of(problem.k), unit_of(reverse.v)),
    )
    gates = gate_arguments(problem)
    within = Launch(
        pairs.triton_chunk_pairs,
        programs=blocks * key_heads,
        arguments=(*shared, parts.beta, problem.sequences, *gates),
        constants=(*shared_constants(problem)[:4], *units, terms, config.step, config.precision),
        warps=config.warps,
        stages=config.stages,
        scratch=(matrices, vectors),
    )
    counts = (problem.sequences, forward.edges, reverse.edges, tokens, heads, heads // key_heads)
    unrounded = config.precision == "bf16" and forward.edges and reverse.edges
    ends = [dense_and_aligned(scan.initial_state) if unrounded else None for scan in (forward, reverse)]
    across = Launch(
        triton_chunk_gradients,
        programs=2 * blocks * key_heads,
        arguments=(*shared, forward.states, reverse.states, *ends, *targets, gates[4], *counts),
        constants=(*shared_constants(problem)[:3], *units, terms, config.keys, config.step, config.precision),
        warps=config.warps,
        stages=config.stages,
    )
    return [within, across]
