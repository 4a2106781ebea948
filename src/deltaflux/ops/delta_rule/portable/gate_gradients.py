"""The last kernel of the backward pass, on both GPU back ends: from parts of dg and dbeta to the inputs' gradients."""

import triton
import triton.language as tl

from deltaflux.device.gates import (
    LOG2_E,
    RESET,
    activate_gates,
    decay_gate_gradients,
    head_gates,
    is_tiny,
    load_gates,
    sigmoid_gradient,
)
from deltaflux.device.rows import dense_head, load_tile, store_tile
from deltaflux.device.sequences import locate_block
from deltaflux.ops.delta_rule.kernel_arguments import VARYING, gate_arguments
from deltaflux.ops.delta_rule.problem import GateParts, Gradients, Problem
from deltaflux.runtime import sums
from deltaflux.runtime.guard import zero_spare_rows
from deltaflux.runtime.launch import Launch

_HEADS = tl.constexpr(8)


@triton.jit
def _sum_parts(
    parts: tl.tensor, number: tl.tensor, index: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    total = tl.zeros([_HEADS, BLOCK], tl.float32)
    for i in tl.static_range(COUNT):
        total += tl.load(parts + (number * COUNT + i) * BLOCK + index, mask=index >= 0, other=0.0)
    return total


@triton.jit(do_not_specialize=("sequences", *VARYING))
def triton_gate_gradients(
    g_parts: tl.tensor,
    beta_parts: tl.tensor,
    leaving_parts: tl.tensor,
    grad_q: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    grad_g: tl.tensor,
    grad_beta: tl.tensor,
    shares: tl.tensor,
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
    BETA_RANGE: tl.constexpr,
    BLOCK: tl.constexpr,
    G_PARTS: tl.constexpr,
    BETA_PARTS: tl.constexpr,
) -> None:
    """A program takes a few heads of one block. It also zeroes its share of the rows of no sequence."""
    if cu_seqlens is not None:
        targets, keys = (grad_q, grad_k, grad_v, grad_g, grad_beta), heads // group * K
        widths = (keys, keys, heads * V, heads, heads)
        for i in tl.static_range(len(targets)):
            zero_spare_rows(cu_seqlens, sequences, tokens, targets[i], (widths[i], 1, 1), widths[i], 1)
    block, first_head = tl.program_id(0) // tl.cdiv(heads, _HEADS), tl.program_id(0) % tl.cdiv(heads, _HEADS) * _HEADS
    _, batch, start, length, first = locate_block(cu_seqlens, block, sequences, tokens, BLOCK)
    real = first_head + tl.arange(0, _HEADS)[:, None] < heads
    head, index = tl.minimum(first_head + tl.arange(0, _HEADS), heads - 1)[:, None], tl.arange(0, BLOCK)[None, :]
    token = first + index + tl.zeros_like(head)
    present, number = (token < length) & real, block.to(tl.int64) * heads + head
    g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
    gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
    a, b = load_gates(gates, token, length)
    decay, strength = activate_gates(gates, a, b, present, A_log is not None, BETA_RANGE)

    index += tl.zeros_like(head)
    dg, dbeta = (
        _sum_parts(g_parts, number, index, G_PARTS, BLOCK),
        _sum_parts(beta_parts, number, index, BETA_PARTS, BLOCK),
    )
    if leaving_parts is not None:
        dg = tl.cumsum(dg, 1, reverse=True) + tl.cumsum(_sum_parts(leaving_parts, number, index - 1, G_PARTS, BLOCK), 1)
        tiny = is_tiny(strength) & present
        dbeta = tl.where(is_tiny(strength), dbeta, dbeta / strength)
        if tl.max(tiny.to(tl.int32)) > 0:
            _scale_rows(grad_v, (tokens, heads), (batch, start, length), first_head, first, tiny, strength, V)
    dg = tl.where(present & (decay != RESET), dg, 0.0)
    if A_log is not None:
        # The gate as it was used stays finite, so a reset adds zero here.
        dg, dA_log = decay_gate_gradients(a.to(tl.float32), decay * (1.0 / LOG2_E), gates.rate, gates.bias, dg)
        shares += block.to(tl.int64) * (1 if dt_bias is None else 2) * heads + head
        tl.store(shares, tl.sum(dA_log, 1, keep_dims=True), mask=real)
        if dt_bias is not None:
            tl.store(shares + heads, tl.sum(dg, 1, keep_dims=True), mask=real)
    if BETA_RANGE:
        dbeta *= BETA_RANGE * sigmoid_gradient(b.to(tl.float32))
    place = (batch.to(tl.int64) * tokens + start + token) * heads + head
    tl.store(grad_g + place, dg.to(grad_g.dtype.element_ty), mask=present)
    tl.store(grad_beta + place, dbeta.to(grad_beta.dtype.element_ty), mask=present)


@triton.jit
def _scale_rows(
    grad_v: tl.tensor,
    sizes: tl.tuple,
    span: tl.tuple,
    first_head: tl.tensor,
    first: tl.tensor,
    tiny: tl.tensor,
    beta: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Turn the rows that hold Z into dV = beta Z."""
    token = first + tl.arange(0, tiny.shape[1])
    for head in range(first_head, tl.minimum(first_head + _HEADS, sizes[1])):
        chosen = (first_head + tl.arange(0, _HEADS) == head)[:, None]
        factor = tl.sum(tl.where(chosen, tl.where(tiny, beta, 1.0), 0.0), 0)
        rows = dense_head(grad_v, sizes, span, head, V)
        for column in range(0, V, 32):
            value = tl.arange(0, 32) + column
            store_tile(rows, token, value, load_tile(rows, token, value, V) * factor[:, None], V)


def plan(problem: Problem, parts: GateParts, gradients: Gradients) -> list[Launch]:
    blocks, heads, g_parts, block = parts.g.shape
    sizes = (problem.k.shape[3], problem.v.shape[3])
    shares = None if problem.A_log is None else parts.g.new_empty(blocks, 1 if problem.dt_bias is None else 2, heads)
    launch = Launch(
        triton_gate_gradients,
        programs=blocks * -(-heads // _HEADS.value),
        arguments=(*parts, *gradients[:5], shares, problem.sequences, *gate_arguments(problem)),
        constants=(*sizes, problem.beta_range, block, g_parts, parts.beta.shape[2]),
        warps=4,
    )
    if shares is None or gradients.A_log is None:
        return [launch]
    return [launch._replace(scratch=(shares,)), sums.plan(shares, gradients.A_log, gradients.dt_bias)]
