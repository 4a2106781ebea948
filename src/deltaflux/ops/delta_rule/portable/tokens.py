"""A token's step on a tile of the state, in float32 without tensor cores: what the token-by-token kernels share.

A program holds some value rows of one head's transposed state as [blocks, values, keys of a block]. With several
blocks, a row is shared between few lanes, so its two dot products need few shuffles.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import Gates, activate_gates, decay_parts, inverse_norm, load_gates
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.launch import is_aligned

ROW_NAMES = (*"qkvo", *(f"{name}_{axis}" for name in "qkvo" for axis in ("batch", "token", "head", "column")))
POOL_AXES = ("", "_slot", "_head", "_value", "_key")


class Config(NamedTuple):
    keys: int  # Of a block.
    values: int  # Rows of a program.
    warps: int
    least_rows: int = 0  # The value rows for each processor from which it is the better choice.

    def tile(self, keys: int) -> tuple[int, int, int]:
        return padded_keys(keys) // self.keys, self.values, self.keys


def padded_keys(keys: int) -> int:
    return 1 << (keys - 1).bit_length()


def warp_configs(keys: int, state_v_first: bool) -> list[Config]:
    """Where a program is a warp, from small batches to large. Measured on an H100."""
    keys = padded_keys(keys)
    if keys > 128:
        return [Config(32 if state_v_first else keys, 8, 1)]
    if state_v_first:
        return [Config(min(keys, 32), 8, 1), Config(min(keys, 32), 16, 1, least_rows=100)]
    return [Config(keys, 16, 1)]


def in_order(configs: list[Config], problem: Problem, processors: int) -> list[Config]:
    """With the best for this batch first."""
    rows = problem.sequences * problem.v.shape[2] * problem.v.shape[3] // processors
    return sorted(configs, key=lambda config: (config.least_rows > rows, -config.least_rows))


def row_arguments(problem: Problem, o: Tensor) -> list[Any]:
    return [item for x in (problem.q, problem.k, problem.v, o) for item in (x, *x.stride())]


def state_arguments(state: Tensor | None, state_v_first: bool) -> tuple[Any, ...]:
    """What `tile_pointers` takes as a pool."""
    return (None, 0, 0, 0, 0) if state is None else (state, *(state if state_v_first else state.mT).stride())


def is_dense(state: Tensor | None) -> bool:
    """Whether each head's matrix is contiguous and starts on 16 bytes."""
    return state is not None and state.stride(2) == state.shape[3] and is_aligned(state)


class Tokens(NamedTuple):
    """A program's share of a sequence's inputs. Strides are along tokens and then columns."""

    q: tl.tensor
    q_strides: tl.tuple
    k: tl.tensor
    k_strides: tl.tuple
    v: tl.tensor  # [1, values, 1] pointers
    v_stride: tl.tensor
    gates: Gates
    key: tl.tensor
    value: tl.tensor
    length: tl.tensor


@triton.jit
def tile_indices(part: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The keys [blocks, keys of a block] and the values [1, values, 1]."""
    key = tl.arange(0, TILE[0])[:, None] * TILE[2] + tl.arange(0, TILE[2])[None, :]
    return key, part * TILE[1] + tl.arange(0, TILE[1])[None, :, None]


@triton.jit
def find_tokens(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, gates: Gates, span: tl.tuple, heads: tl.tuple, indices: tl.tuple
) -> Tokens:
    """Each input comes with its four strides. `heads` are the key's and the value's."""
    batch, start, length = span
    queries = q[0] + batch * q[1] + start * q[2] + heads[0] * q[3]
    keys = k[0] + batch * k[1] + start * k[2] + heads[0] * k[3]
    values = v[0] + batch * v[1] + start * v[2] + heads[1] * v[3] + indices[1] * v[4]
    return Tokens(queries, (q[2], q[4]), keys, (k[2], k[4]), values, v[2], gates, indices[0], indices[1], length)


@triton.jit
def _load_row(
    row: tl.tensor, stride: tl.tensor, key: tl.tensor, present: tl.tensor, K: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    pointers = tl.multiple_of(row + key, (16, 16)) if ALIGNED else row + key * stride
    return tl.load(pointers, mask=key < tl.where(present, K, 0), other=0.0)


@triton.jit
def load_token(x: Tokens, token: tl.tensor, K: tl.constexpr, V: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    """q, k, v, g and beta as they are stored, or zeros past the end."""
    present = token < x.length
    q = _load_row(x.q + token * x.q_strides[0], x.q_strides[1], x.key, present, K, ALIGNED)
    k = _load_row(x.k + token * x.k_strides[0], x.k_strides[1], x.key, present, K, ALIGNED)
    v = tl.load(x.v + token * x.v_stride, mask=x.value < tl.where(present, V, 0), other=0.0)
    g, beta = load_gates(x.gates, token, x.length)
    return q, k, v, g, beta


@triton.jit
def tile_pointers(
    pool: tl.tuple,
    slot: tl.tensor,
    head: tl.tensor,
    part: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    V_FIRST: tl.constexpr,
    DENSE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers and a mask, in which slot -1 has nothing. Blocks and values are one axis: Triton versions order three
    differently."""
    row = tl.arange(0, TILE[0] * TILE[1])[:, None]
    value, key = part * TILE[1] + row % TILE[1], row // TILE[1] * TILE[2] + tl.arange(0, TILE[2])[None, :]
    state, inside = pool[0] + slot * pool[1] + head * pool[2], (key < K) & (value < tl.where(slot >= 0, V, 0))
    if DENSE:
        return tl.multiple_of(state, 16) + (value * K + key if V_FIRST else key * V + value), inside
    else:
        return state + value * pool[3] + key * pool[4], inside


@triton.jit
def load_state(place: tl.tuple, TILE: tl.constexpr) -> tl.tensor:
    return tl.load(place[0], mask=place[1], other=0.0).to(tl.float32).reshape(TILE[0], TILE[1], TILE[2])


@triton.jit
def store_state(place: tl.tuple, tile: tl.tensor) -> None:
    tl.store(place[0], tile.reshape(place[1].shape), mask=place[1])


@triton.jit
def _dot_rows(state: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(state * x[:, None, :], 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def update(state: tl.tensor, k: tl.tensor, u: tl.tensor, g: tl.tensor) -> tl.tensor:
    """2^g S + k u^T. A log's entry goes through it too, and so gives the very bits of its step."""
    keep, change = decay_parts(g)
    return tl.fma(state, keep, tl.fma(state, change, u * k.to(tl.float32)[:, None, :]))


@triton.jit
def step(
    state: tl.tensor,
    token: tl.tuple,
    gates: Gates,
    scale: tl.tensor,
    L2NORM: tl.constexpr,
    RAW_GATE: tl.constexpr,
    BETA_RANGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """From `load_token`: the next state, the output, and the u and g of the `update`."""
    q, k, v = token[0].to(tl.float32), token[1].to(tl.float32), token[2].to(tl.float32)
    g, beta = activate_gates(gates, token[3], token[4], True, RAW_GATE, BETA_RANGE)
    key = 1.0
    if L2NORM:
        key, scale = inverse_norm(tl.sum(tl.sum(k * k, 0), 0)), scale * inverse_norm(tl.sum(tl.sum(q * q, 0), 0))
    keep, change = decay_parts(g)
    u = beta * key * (v - (keep + change) * key * _dot_rows(state, k))
    state = update(state, k, u, g)
    return state, scale * _dot_rows(state, q), u, g
