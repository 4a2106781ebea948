"""The gradients of q and k, and the parts of those of the gates, from what the two scans left. No program waits.

Within a block of tokens, with S its first state, D the gradient of its last, and the other names of docs/kernels.md:

    F = lower part of decay beta_j dO_i . Y_j            E = -strictly lower part of decay beta_i beta_j Z_i . Y_j
    dQ = e dO S + F K                                     dK = f beta Y D - e beta Z S + F^T Q + (E + E^T) K

dg_t sums every path that crosses token t, and nothing else, so it has no terms that cancel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import Gates, activate_gates, head_gates, inverse_norm, load_gates, through_norm
from deltaflux.device.products import product
from deltaflux.device.rows import Head, dense_head, load_tile, row_squares, store_tile, strided_head
from deltaflux.device.sequences import locate_block
from deltaflux.device.states import saved_slot, saved_state
from deltaflux.ops.delta_rule.kernel_arguments import (
    STRIDES,
    VARYING,
    GateParts,
    gate_arguments,
    shared_constants,
    strided_rows,
    unit_of,
)
from deltaflux.ops.delta_rule.portable.config import BLOCK, choose_gradient_config
from deltaflux.ops.delta_rule.portable.tiles import gate_parts
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import count_blocks

_BLOCK = tl.constexpr(BLOCK)


class _Decays(NamedTuple):
    between: tl.tensor  # [own, every]: from the earlier token to the later.
    since_start: tl.tensor  # [own]
    until_end: tl.tensor
    total: tl.tensor
    beta: tl.tensor  # [every]


class _Values(NamedTuple):
    """One value head's dO, Z and Y."""

    grad_o: Head
    z: Head
    y: Head


@triton.jit
def _decays(
    gates: Gates,
    stored: tl.tuple,
    own: tl.tensor,
    every: tl.tensor,
    length: tl.tensor,
    RAW_GATE: tl.constexpr,
    BETA_RANGE: tl.constexpr,
    PRECISE: tl.constexpr,
) -> _Decays:
    g, beta = activate_gates(gates, stored[0], stored[1], every < length, RAW_GATE, BETA_RANGE)
    parts, between, before, after, total = gate_parts(g, PRECISE), 0.0, 0.0, 0.0, 0.0
    for i in tl.static_range(len(parts)):
        sums, whole = tl.cumsum(parts[i]), tl.sum(parts[i])
        rows = tl.gather(sums, own % _BLOCK, 0)
        between, before, after = rows[:, None] - sums[None, :] + between, rows + before, whole - rows + after
        total = whole + total
    between = tl.where(own[:, None] >= every[None, :], between, -between)
    return _Decays(tl.exp2(between), tl.exp2(before), tl.exp2(after), tl.exp2(total), beta)


@triton.jit
def _value_products(
    x: _Values, own: tl.tensor, every: tl.tensor, V: tl.constexpr, VALUES: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tuple:
    """dO Y^T, Z Y^T, Y dO^T and Y Z^T, each [own, every]."""
    f = tl.zeros([own.shape[0], _BLOCK], tl.float32)
    e, f_transposed, e_transposed = f, f, f
    for first in range(0, V, VALUES):
        value = tl.arange(0, VALUES) + first
        y, y_transposed = load_tile(x.y, own, value, V), load_tile(x.y, every, value, V, True)
        f += product(load_tile(x.grad_o, own, value, V), y_transposed, PRECISION)
        e += product(load_tile(x.z, own, value, V), y_transposed, PRECISION)
        f_transposed += product(y, load_tile(x.grad_o, every, value, V, True), PRECISION)
        e_transposed += product(y, load_tile(x.z, every, value, V, True), PRECISION)
    return f, e, f_transposed, e_transposed


@triton.jit
def _state_products(
    x: _Values,
    saved: tl.tuple,
    own: tl.tensor,
    key: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """dO S, Z S and Y D, each [own, key], and the program's share of the sum of S times D."""
    ROWS: tl.constexpr = own.shape[0]
    read = tl.zeros([ROWS, key.shape[0]], tl.float32)
    recalled, written = read, read
    for first in range(0, V, VALUES):
        value = tl.arange(0, VALUES) + first
        state = load_tile(saved[0], value, key, K)
        read += product(load_tile(x.grad_o, own, value, V), state, PRECISION)
        recalled += product(load_tile(x.z, own, value, V), state, PRECISION)
        written += product(load_tile(x.y, own, value, V), load_tile(saved[1], value, key, K), PRECISION)
    kept = tl.zeros([ROWS, key.shape[0]], tl.float32)
    for first in range(0, V, _BLOCK):
        row = own % _BLOCK + first
        kept += load_tile(saved[0], row, key, K).to(tl.float32) * load_tile(saved[1], row, key, K)
    return read, recalled, written, tl.sum(kept)


@triton.jit(do_not_specialize=(*STRIDES, "sequences", "state_edges", "gradient_edges", *VARYING))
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
    states: tl.tensor,
    grad_states: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    g_parts: tl.tensor,
    beta_parts: tl.tensor,
    sequences: tl.int32,
    state_edges: tl.int32,
    gradient_edges: tl.int32,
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
    K_UNIT: tl.constexpr,
    V_UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes ROWS tokens of one block of one key head, and sums over its value heads."""
    PARTS: tl.constexpr = _BLOCK // ROWS
    TERMS: tl.constexpr = 1 + (K + KEYS - 1) // KEYS
    PRECISE: tl.constexpr = k.dtype.element_ty == tl.float32
    part, key_heads = tl.program_id(0) % PARTS, heads // group
    block, key_head = tl.program_id(0) // PARTS // key_heads, tl.program_id(0) // PARTS % key_heads
    sequence, batch, start, length, first = locate_block(cu_seqlens, block, sequences, tokens, _BLOCK)
    if first >= length:
        return
    span, sizes = (batch, start, length), (tokens, heads)
    g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
    queries = strided_head(q, (q_batch, q_token, q_head), span, key_head, K_UNIT)
    keys = strided_head(k, (k_batch, k_token, k_head), span, key_head, K_UNIT)
    own, every = first + part * ROWS + tl.arange(0, ROWS), first + tl.arange(0, _BLOCK)
    row, column = own[:, None], every[None, :]
    query = tl.full([_BLOCK], 1.0, tl.float32)
    key = query
    if L2NORM:
        query, key = inverse_norm(row_squares(queries, every, K, 32)), inverse_norm(row_squares(keys, every, K, 32))
    own_query, own_key = tl.gather(query, own % _BLOCK, 0), tl.gather(key, own % _BLOCK, 0)

    # The matrices, with the norms as factors, are summed over heads before they meet K and Q.
    scores = tl.zeros([ROWS, _BLOCK], tl.float32)
    gram, for_q, from_q, from_k = scores, scores, scores, scores
    for first_key in range(0, K, KEYS):
        columns = tl.arange(0, KEYS) + first_key
        transposed = load_tile(keys, every, columns, K, True)
        scores += product(load_tile(queries, own, columns, K), transposed, PRECISION)
        gram += product(load_tile(keys, own, columns, K), transposed, PRECISION)
    for head in range(key_head * group, (key_head + 1) * group):
        gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
        stored = load_gates(gates, every, length)
        upstream = strided_head(grad_o, (v_batch, v_token, v_head), span, head, V_UNIT)
        x = _Values(upstream, dense_head(z, sizes, span, head, V), dense_head(y, sizes, span, head, V))
        f, e, f_transposed, e_transposed = _value_products(x, own, every, V, VALUES, PRECISION)
        decays = _decays(gates, stored, own, every, length, A_log is not None, BETA_RANGE, PRECISE)
        number = block.to(tl.int64) * heads + head
        tl.store(beta_parts + number * _BLOCK + own % _BLOCK, tl.sum(tl.where(row == column, e, 0.0), 1))
        strength, own_strength = (decays.beta * key)[None, :], tl.gather(decays.beta * key, own % _BLOCK, 0)[:, None]
        f = tl.where(row >= column, f * (decays.between * strength * (own_query * scale)[:, None]), 0.0)
        e = tl.where(row > column, e, tl.where(row < column, e_transposed, 0.0))
        e *= -decays.between * strength * own_strength
        for_q, from_k = for_q + f, from_k + e
        from_q += tl.where(
            row <= column, f_transposed * (decays.between * own_strength * (query * scale)[None, :]), 0.0
        )
        # Entry s sums the paths from tokens up to s to later ones, so it belongs to token s + 1.
        crossing = tl.sum(tl.where(row > column, tl.cumsum(f * scores + e * gram, 1), 0.0), 0)
        tl.store(g_parts + (number * PARTS + part) * (TERMS * _BLOCK) + (every + 1) % _BLOCK, crossing)

    state_slot = saved_slot(state_edges, sequence, span, tokens, first, _BLOCK)
    gradient_slot = saved_slot(gradient_edges, sequence, span, tokens, first + _BLOCK, _BLOCK)
    q_target = dense_head(grad_q, (tokens, key_heads), span, key_head, K)
    k_target = dense_head(grad_k, (tokens, key_heads), span, key_head, K)
    q_along = tl.zeros([ROWS], tl.float32)
    k_along = q_along
    for first_key in range(0, K, KEYS):
        columns = tl.arange(0, KEYS) + first_key
        all_keys = load_tile(keys, every, columns, K)
        dq = product(for_q, all_keys, PRECISION)
        dk = product(from_k, all_keys, PRECISION) + product(from_q, load_tile(queries, every, columns, K), PRECISION)
        for head in range(key_head * group, (key_head + 1) * group):
            gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
            stored = load_gates(gates, every, length)
            upstream = strided_head(grad_o, (v_batch, v_token, v_head), span, head, V_UNIT)
            x = _Values(upstream, dense_head(z, sizes, span, head, V), dense_head(y, sizes, span, head, V))
            saved = (
                saved_state(states, state_slot, heads, head, K, V),
                saved_state(grad_states, gradient_slot, heads, head, K, V),
            )
            read, recalled, written, kept = _state_products(x, saved, own, columns, K, V, VALUES, PRECISION)
            decays = _decays(gates, stored, own, every, length, A_log is not None, BETA_RANGE, PRECISE)
            own_strength = tl.gather(decays.beta * key, own % _BLOCK, 0)
            read *= (decays.since_start * own_query * scale)[:, None]
            recalled *= (-decays.since_start * own_strength)[:, None]
            written *= (decays.until_end * own_strength)[:, None]
            dq, dk = dq + read, dk + recalled + written
            own_keys = load_tile(keys, own, columns, K)
            arriving = tl.sum(read * load_tile(queries, own, columns, K) + recalled * own_keys, 1)
            crossing = tl.sum(tl.where(row >= column, arriving[:, None], tl.sum(written * own_keys, 1)[:, None]), 0)
            term = ((block.to(tl.int64) * heads + head) * PARTS + part) * TERMS + 1 + first_key // KEYS
            tl.store(g_parts + term * _BLOCK + every % _BLOCK, crossing + kept * decays.total)
        if L2NORM:
            own_queries, own_keys = load_tile(queries, own, columns, K), load_tile(keys, own, columns, K)
            q_along, k_along = q_along + tl.sum(dq * own_queries, 1), k_along + tl.sum(dk * own_keys, 1)
            if K <= KEYS:
                dq = through_norm(dq, own_queries, q_along[:, None], own_query[:, None])
                dk = through_norm(dk, own_keys, k_along[:, None], own_key[:, None])
        store_tile(q_target, own, columns, dq, K)
        store_tile(k_target, own, columns, dk, K)
    if L2NORM and K > KEYS:
        tl.debug_barrier()
        _project(q_target, queries, own, q_along, own_query, K, KEYS)
        _project(k_target, keys, own, k_along, own_key, K, KEYS)


@triton.jit
def _project(
    target: Head, x: Head, own: tl.tensor, along: tl.tensor, factor: tl.tensor, K: tl.constexpr, KEYS: tl.constexpr
) -> None:
    """Take stored gradients through the norm, now that whole rows are known."""
    for first in range(0, K, KEYS):
        columns = tl.arange(0, KEYS) + first
        stored, rows = load_tile(target, own, columns, K), load_tile(x, own, columns, K)
        tl.debug_barrier()  # Several threads may hold an element, and all must read it before one writes.
        store_tile(target, own, columns, through_norm(stored, rows, along[:, None], factor[:, None]), K)


def plan(
    problem: Problem, forward: Scan, reverse: Scan, grad_q: Tensor, grad_k: Tensor, gpu: Gpu
) -> tuple[Launch, GateParts]:
    batch, tokens, heads, _ = problem.v.shape
    _, _, key_heads, keys = problem.k.shape
    config, blocks = choose_gradient_config(problem, gpu), count_blocks(problem.cu_seqlens, batch, tokens, BLOCK)
    parts = BLOCK // config.rows
    terms = parts * (1 + -(-keys // config.keys))
    g_parts, beta_parts = (grad_q.new_empty(blocks, heads, n, BLOCK, dtype=torch.float32) for n in (terms, 1))
    inputs = (*strided_rows(problem.q), *strided_rows(problem.k), *strided_rows(reverse.v))
    saved = (forward.solved, reverse.solved, forward.states, reverse.states)
    counts = (problem.sequences, forward.edges, reverse.edges)
    launch = Launch(
        triton_chunk_gradients,
        programs=blocks * key_heads * parts,
        arguments=(*inputs, *saved, grad_q, grad_k, g_parts, beta_parts, *counts, *gate_arguments(problem)),
        constants=(*shared_constants(problem)[:4], unit_of(problem.k), unit_of(reverse.v), *config[:-2]),
        warps=config.warps,
        stages=config.stages,
        scratch=(g_parts, beta_parts),
    )
    return launch, GateParts(g_parts, beta_parts)
