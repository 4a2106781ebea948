"""The chunked forward pass as one Triton kernel.

A program carries some value columns of one head's state through one sequence. docs/kernels.md has the equations.
Everything is transposed, with tokens along columns, so that the state is the left operand of its products and
can stay in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import activate_gates, decay_parts, head_gates, inverse_norm, load_gates
from deltaflux.device.products import invert_triangle, product
from deltaflux.device.sequences import sequence_bounds
from deltaflux.device.states import state_pointers
from deltaflux.ops.delta_rule.kernel_arguments import VARYING, chunk_arguments, shared_constants
from deltaflux.ops.delta_rule.portable.config import choose_config
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime import guard
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch, with_aligned_rows


@triton.jit
def _decays(g: tl.tensor, PRECISE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Sums of g: from each row's token to each column's, up to each token, after each token, and over the chunk."""
    if PRECISE:
        # Sums of multiples of 1/64 are exact, so differences stay precise after a token with strong decay.
        coarse = tl.floor(g * 64.0 + 0.5) * (1.0 / 64.0)
        between, before, after, total = _sums(coarse)
        fine = _sums(g - coarse)
        return between + fine[0], before + fine[1], after + fine[2], total + fine[3]
    else:
        return _sums(g)


@triton.jit
def _sums(g: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    sums, total = tl.cumsum(g), tl.sum(g)
    return sums[None, :] - sums[:, None], sums, total - sums, total


class _Rows(NamedTuple):
    """One chunk of one head of q, k or v."""

    pointers: tl.tensor  # To each token's row.
    present: tl.tensor


@triton.jit
def _load(rows: _Rows, column: tl.tensor, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """A tile that is needed both ways round is loaded twice, or Triton leaves it unswizzled in shared memory."""
    if TRANSPOSED:
        mask = rows.present[None, :] & (column < WIDTH)[:, None]
        return tl.load(rows.pointers[None, :] + column[:, None], mask=mask, other=0.0)
    else:
        mask = rows.present[:, None] & (column < WIDTH)[None, :]
        return tl.load(rows.pointers[:, None] + column[None, :], mask=mask, other=0.0)


@triton.jit
def _step(
    state: tl.tuple,
    q: _Rows,
    k: _Rows,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    L2NORM: tl.constexpr,
    PRECISION: tl.constexpr,
    INVERSE_PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tuple]:
    """One chunk's output, shaped like v [V, chunk], and the next state."""
    CHUNK: tl.constexpr = v.shape[1]
    KEYS: tl.constexpr = state[0].shape[1]
    gram, scores = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    recalled, o, q_squares = tl.zeros(v.shape, tl.float32), tl.zeros(v.shape, tl.float32), 0.0
    keys = ()
    for i in tl.static_range(len(state)):
        column = i * KEYS + tl.arange(0, KEYS)
        keys += (_load(k, column, K, False),)
        kt, qt = _load(k, column, K, True), _load(q, column, K, True)
        gram += product(keys[i], kt, PRECISION)
        scores += product(keys[i], qt, PRECISION)
        recalled += product(state[i], kt, PRECISION)
        o += product(state[i], qt, PRECISION)
        if L2NORM:
            queries = _load(q, column, K, False).to(tl.float32)
            q_squares += tl.sum(queries * queries, 1)

    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    between, before, after, total = _decays(g, v.dtype == tl.float32)
    decay, read = tl.where(row <= column, tl.exp2(between), 0.0), tl.exp2(before)
    recall, query = read, scale
    if L2NORM:
        # Normalisation never touches q or k: it goes into the factors of the products.
        key = inverse_norm(tl.sum(tl.where(row == column, gram, 0.0), 0))
        gram, beta, recall, query = (
            gram * key[None, :],
            beta * key,
            read * key,
            scale * inverse_norm(q_squares)[None, :],
        )
    decay *= beta[:, None]
    inverse = invert_triangle(tl.where(row < column, -gram * decay, 0.0), INVERSE_PRECISION)
    y = product(v.to(tl.float32) - recalled * recall[None, :], inverse, PRECISION)
    o = (o * read[None, :] + product(y, scores * decay, PRECISION)) * query

    # Tensor cores truncate their sums, so the state itself is added last, outside the product.
    keep, change = decay_parts(total)
    y *= (tl.exp2(after) * beta)[None, :]
    next_state = ()
    for i in tl.static_range(len(state)):
        next_state += (tl.fma(state[i], keep, state[i] * change + product(y, keys[i], PRECISION)),)
    return o, next_state


_STRIDES = tuple(f"{name}_{axis}" for name in "qkv" for axis in ("batch", "token", "head"))


@triton.jit(do_not_specialize=(*_STRIDES, *VARYING))
def triton_chunk_forward(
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
) -> None:
    """The strides of q and k count K_UNIT elements and those of v V_UNIT, which tells the compiler their alignment."""
    PARTS: tl.constexpr = (V + VALUES - 1) // VALUES
    chain, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    head = chain % heads
    batch, start, length = sequence_bounds(cu_seqlens, chain // heads, tokens)
    g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
    gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
    key, value = tl.arange(0, KEYS), part * VALUES + tl.arange(0, VALUES)
    q += (batch * q_batch + start * q_token + head // group * q_head) * K_UNIT
    k += (batch * k_batch + start * k_token + head // group * k_head) * K_UNIT
    v += (batch * v_batch + start * v_token + head * v_head) * V_UNIT
    o += ((batch.to(tl.int64) * tokens + start) * heads + head) * V

    # The state is held as blocks of KEYS columns, which bounds the registers that each product's operands take.
    state = ()
    for i in tl.static_range((K + KEYS - 1) // KEYS):
        block = tl.zeros([VALUES, KEYS], tl.float32)
        if initial_state is not None:
            source, inside = state_pointers(initial_state, chain, value, i * KEYS + key, K, V, V_FIRST)
            block = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        state += (block,)
    next_g, next_beta = load_gates(gates, tl.arange(0, CHUNK), length)
    for first in tl.range(0, length, CHUNK, num_stages=STAGES):
        token = first + tl.arange(0, CHUNK)
        present = token < length
        queries, keys = _Rows(q + token * q_token * K_UNIT, present), _Rows(k + token * k_token * K_UNIT, present)
        values = _load(_Rows(v + token * v_token * V_UNIT, present), value, V, True)
        decay, strength = activate_gates(gates, next_g, next_beta, present, A_log is not None, BETA_RANGE)
        next_g, next_beta = load_gates(gates, token + CHUNK, length)
        output, state = _step(
            state, queries, keys, values, decay, strength, scale, K, L2NORM, PRECISION, INVERSE_PRECISION
        )
        outputs = o + (token.to(tl.int64) * heads * V)[None, :] + value[:, None]
        tl.store(outputs, output.to(o.dtype.element_ty), mask=present[None, :] & (value < V)[:, None])
    if final_state is not None:
        for i in tl.static_range(len(state)):
            target, inside = state_pointers(final_state, chain, value, i * KEYS + key, K, V, V_FIRST)
            tl.store(target, state[i], mask=inside)


def _unit(x: Tensor) -> int:
    """The alignment of dense rows, in elements, up to 16 bytes."""
    return min(x.shape[3] & -x.shape[3], 16 // x.element_size())


def _rows(x: Tensor, unit: int) -> tuple[Tensor, int, int, int]:
    x, batch, token, head = with_aligned_rows(x, unit)
    return x, batch // unit, token // unit, head // unit


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu) -> list[Launch]:
    _, _, heads, values = o.shape
    config = choose_config(o.dtype, problem.k.shape[3], gpu)
    k_unit, v_unit = _unit(problem.k), _unit(problem.v)
    inputs = (*_rows(problem.q, k_unit), *_rows(problem.k, k_unit), *_rows(problem.v, v_unit))
    launch = Launch(
        triton_chunk_forward,
        programs=problem.sequences * heads * -(-values // config.values),
        arguments=(*inputs, *chunk_arguments(problem, o, final_state)),
        constants=(*shared_constants(problem), k_unit, v_unit, *config[:-1]),
        warps=config.warps,
        stages=config.stages,
    )
    return [*guard.plan(problem.cu_seqlens, o, overlap=False), launch]


plans = plan
