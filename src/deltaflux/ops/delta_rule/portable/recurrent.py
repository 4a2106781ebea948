"""The rule token by token, in float32 without tensor cores: one kernel for the recurrent form and for decode.

A program holds some value rows of one head's transposed state as [blocks, values, keys of a block]. With several
blocks, a row is shared between few lanes, so its two dot products need few shuffles.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import activate_gates, decay_parts, head_gates, inverse_norm, load_gates
from deltaflux.device.sequences import sequence_bounds
from deltaflux.ops.delta_rule.kernel_arguments import VARYING, gate_arguments, shared_constants
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.guard import guard_packed
from deltaflux.runtime.launch import Launch, is_aligned
from deltaflux.runtime.sequences import BAD_SLOTS, LONG_SEQUENCE

_BAD_SLOTS, _LONG_SEQUENCE = tl.constexpr(BAD_SLOTS), tl.constexpr(LONG_SEQUENCE)


@triton.jit
def _load_row(
    row: tl.tensor, stride: tl.tensor, key: tl.tensor, present: tl.tensor, K: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    pointers = tl.multiple_of(row + key, (16, 16)) if ALIGNED else row + key * stride
    return tl.load(pointers, mask=key < tl.where(present, K, 0), other=0.0)


@triton.jit
def _dot_rows(state: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(state * x[:, None, :], 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _step(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    L2NORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One token's output and the next state."""
    q, k = q.to(tl.float32), k.to(tl.float32)
    key = 1.0
    if L2NORM:
        key, scale = inverse_norm(tl.sum(tl.sum(k * k, 0), 0)), scale * inverse_norm(tl.sum(tl.sum(q * q, 0), 0))
    keep, change = decay_parts(g)
    u = beta * key * (v.to(tl.float32) - (keep + change) * key * _dot_rows(state, k))
    state = tl.fma(state, keep, state * change + u * k[:, None, :])
    return scale * _dot_rows(state, q), state


_STRIDES = tuple(f"{name}_{axis}" for name in "qkvo" for axis in ("batch", "token", "head", "column"))
_STATE = ("state", "state_slot", "state_head", "state_value", "state_key", "slots", "slot_stride", "pool_size")


@triton.jit(do_not_specialize=(*"qkvo", *_STRIDES, *_STATE, "sequences", *VARYING))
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
    slots: tl.tensor,
    slot_stride: tl.int64,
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
    ALIGNED_ROWS: tl.constexpr,
    DENSE_STATE: tl.constexpr,
    BLOCKS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """With DECODE a sequence has at most one token, and `state` is updated in place."""
    PARTS: tl.constexpr = (V + VALUES - 1) // VALUES
    chain, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    sequence, head = chain // heads, chain % heads
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
    slot = sequence if slots is None else tl.load(slots + sequence * slot_stride)
    live = True if slots is None else (slot >= 0) & (slot < pool_size)
    if DECODE and cu_seqlens is not None:
        live &= length == 1
    steps = 1 if DECODE and cu_seqlens is None else length

    g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
    gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
    key = tl.arange(0, BLOCKS)[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
    value = part * VALUES + tl.arange(0, VALUES)[None, :, None]
    q += batch * q_batch + start * q_token + head // group * q_head
    k += batch * k_batch + start * k_token + head // group * k_head
    v += batch * v_batch + start * v_token + head * v_head + value * v_column
    outputs = o + batch * o_batch + start * o_token + head * o_head + value * o_column

    # In memory the tile is addressed with blocks and values as one axis: Triton versions order three differently.
    row = tl.arange(0, BLOCKS * VALUES)[:, None]
    tile_value, tile_key = part * VALUES + row % VALUES, row // VALUES * KEYS + tl.arange(0, KEYS)[None, :]
    inside = (tile_key < K) & (tile_value < tl.where(live, V, 0))
    dense = tile_value * K + tile_key if V_FIRST else tile_key * V + tile_value
    tile = tl.zeros([BLOCKS, VALUES, KEYS], tl.float32)
    if state is not None:
        state += slot * state_slot + head * state_head
        strided = state + tile_value * state_value + tile_key * state_key
        source = tl.multiple_of(state, 16) + dense if DENSE_STATE else strided
        tile = tl.load(source, mask=inside, other=0.0).to(tl.float32).reshape(tile.shape)

    # Each token is loaded while the one before it is computed.
    next_q = _load_row(q, q_column, key, steps > 0, K, ALIGNED_ROWS)
    next_k = _load_row(k, k_column, key, steps > 0, K, ALIGNED_ROWS)
    next_v = tl.load(v, mask=value < tl.where(steps > 0, V, 0), other=0.0)
    next_g, next_beta = load_gates(gates, 0, steps)
    for token in range(1, steps + 1):
        q_t, k_t, v_t, g_t, beta_t = next_q, next_k, next_v, next_g, next_beta
        if not DECODE:
            next_q = _load_row(q + token * q_token, q_column, key, token < steps, K, ALIGNED_ROWS)
            next_k = _load_row(k + token * k_token, k_column, key, token < steps, K, ALIGNED_ROWS)
            next_v = tl.load(v + token * v_token, mask=value < tl.where(token < steps, V, 0), other=0.0)
            next_g, next_beta = load_gates(gates, token, steps)
        g_t, beta_t = activate_gates(gates, g_t, beta_t, True, A_log is not None, BETA_RANGE)
        o_t, tile = _step(tile, q_t, k_t, v_t, g_t, beta_t, scale, L2NORM)
        tl.store(outputs + (token - 1) * o_token, tl.where(live, o_t, 0.0), mask=value < V)

    if DECODE:
        tl.store(source, tile.reshape(inside.shape), mask=inside)
    elif final_state is not None:
        tl.store(final_state + chain.to(tl.int64) * (K * V) + dense, tile.reshape(inside.shape), mask=inside)
    # Assertions branch, so they come last, where they hold up no load.
    if slots is not None:
        tl.device_assert(slot < pool_size, _BAD_SLOTS)
    if cu_seqlens is not None:
        guard_packed(cu_seqlens, sequences, tokens, o, (o_token, o_head, o_column), heads, V)
        if DECODE:
            tl.device_assert(length <= 1, _LONG_SEQUENCE)


class Config(NamedTuple):
    keys: int  # Of a block.
    values: int  # Rows of a program.
    warps: int
    least_rows: int = 0  # The value rows for each processor from which it is the better choice.


def configs(problem: Problem) -> list[Config]:
    """From small batches to large. Measured on an H100.

    Decode is bound by memory and wants long runs of it. With more tokens, shuffles and barriers count most.
    """
    keys = 1 << (problem.k.shape[3] - 1).bit_length()
    if problem.form == "decode" and problem.state_v_first:
        return [Config(min(keys, 64), 16, 4)]
    if problem.form == "decode":
        return [Config(keys, 32, 4), Config(keys, 64, 8 if keys > 128 else 4, least_rows=1536)]
    if keys > 128:
        return [Config(32 if problem.state_v_first else keys, 8, 1)]
    if problem.state_v_first:
        return [Config(min(keys, 32), 8, 1), Config(min(keys, 32), 16, 1, least_rows=100)]
    return [Config(keys, 16, 1)]


def _is_dense(state: Tensor) -> bool:
    """Whether each head's matrix is contiguous and starts on 16 bytes."""
    return state.stride(2) == state.shape[3] and is_aligned(state)


def _launch(problem: Problem, o: Tensor, final_state: Tensor | None, config: Config) -> Launch:
    state, slots = problem.initial_state, problem.state_indices
    _, _, heads, values = o.shape
    padded = 1 << (problem.k.shape[3] - 1).bit_length()
    strides = (0, 0, 0, 0) if state is None else (state if problem.state_v_first else state.mT).stride()
    pool = (None, 0, 0) if slots is None or state is None else (slots, slots.stride(0), state.shape[0])
    rows = [item for x in (problem.q, problem.k, problem.v, o) for item in (x, *x.stride())]
    layouts = (is_aligned(problem.q) and is_aligned(problem.k), state is not None and _is_dense(state))
    return Launch(
        triton_recurrent,
        programs=problem.sequences * heads * -(-values // config.values),
        arguments=(*rows, state, *strides, final_state, *pool, problem.sequences, *gate_arguments(problem)),
        constants=(*shared_constants(problem), problem.form == "decode", *layouts, padded // config.keys, *config[:2]),
        warps=config.warps,
        asserts=True,
    )


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu) -> list[Launch]:
    rows = problem.sequences * o.shape[2] * o.shape[3] // gpu.processors
    config = [config for config in configs(problem) if config.least_rows <= rows][-1]
    return [_launch(problem, o, final_state, config)]


def plans(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu) -> list[Launch]:
    return [_launch(problem, o, final_state, config) for config in configs(problem)]
