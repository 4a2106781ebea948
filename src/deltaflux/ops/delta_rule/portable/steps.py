"""Carry a state through a run of chunks. docs/kernels.md has the equations.

Everything is transposed, with tokens along columns, so that the state is the left operand of its products and can stay
in registers. It is a tuple of blocks of key columns.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from deltaflux.device.planes import add_product, row_units, scaled_planes, to_planes, transposed
from deltaflux.device.products import operand
from deltaflux.device.rows import Head, from_token, load_tile, store_tile
from deltaflux.device.states import saved_slot
from deltaflux.ops.delta_rule.portable import prepared
from deltaflux.ops.delta_rule.portable.config import BLOCK
from deltaflux.ops.delta_rule.portable.prepared import load_factor, load_matrix, load_planes, load_scalar

_BLOCK = tl.constexpr(BLOCK)


class Rows(NamedTuple):
    """One head of one sequence, in each tensor with a row for each token."""

    q: Head
    k: Head
    v: Head
    matrices: Head
    o: Head | None
    solved: Head | None


class Saving(NamedTuple):
    """Where training keeps the state at each block."""

    states: tl.tensor
    edges: tl.tensor
    sequence: tl.tensor
    span: tl.tuple
    tokens: tl.tensor
    heads: tl.tensor
    head: tl.tensor


@triton.jit
def _saved(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Rounded here, so that the gradient kernels can multiply it as they load it."""
    return operand(x, "tf32") if FORMAT == "fp16" else x


@triton.jit
def _save(
    saving: Saving,
    slot: tl.tensor,
    state: tl.tuple,
    value: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    FORMAT: tl.constexpr,
) -> None:
    KEYS: tl.constexpr = state[0].shape[1]
    rows = prepared.saved_rows(saving.states, slot, saving.heads, saving.head, K, V)
    for i in tl.static_range(len(state)):
        store_tile(rows, tl.arange(0, KEYS) + i * KEYS, value, _saved(state[i], FORMAT), V, True)


@triton.jit
def _add_scaled(total: tl.tensor, x: tl.tensor, matrix: tl.tuple, unit: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """total + x @ matrix, for a prepared matrix and its unit."""
    if FORMAT == "bf16":
        return add_product(total, to_planes(x, FORMAT), matrix)
    elif x.dtype == tl.float16:
        return total + add_product(tl.zeros_like(total), (x,), matrix) * unit
    else:
        planes, rows = scaled_planes((x.to(tl.float32),), FORMAT)
        return total + add_product(tl.zeros_like(total), planes[0], matrix) * (rows * unit)


@triton.jit
def _step(
    state: tl.tuple,
    x: Rows,
    factors: tl.tensor,
    value: tl.tensor,
    token: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    RELOAD: tl.constexpr,
    FORMAT: tl.constexpr,
    INVERSE_FORMAT: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """One chunk's O and Y, each [value, token], and the next state. In reverse: from dO to dV and Z.

    Everything is loaded where it is first used, which saves registers. The compiler drops what is not used.
    """
    KEYS: tl.constexpr = state[0].shape[1]
    zeros = tl.zeros([value.shape[0], token.shape[0]], tl.float32)
    q_scale, k_scale = prepared.load_scales(factors, token, x.k.first.dtype.element_ty, FORMAT, REVERSE)
    unit, inverse_unit = row_units(state, FORMAT)
    recalled, o, keys, kept = zeros, zeros, (), ()
    keep = tl.load(factors + prepared.KEEP)
    for i in tl.static_range(len(state)):
        column, planes = tl.arange(0, KEYS) + i * KEYS, to_planes(state[i] * inverse_unit, FORMAT)
        kept += (state[i] * keep if FORMAT == "bf16" else tl.zeros_like(state[i]),)
        keys += (load_planes(x.k, k_scale, token, column, K, FORMAT, RELOAD),)
        recalled = add_product(recalled, planes, keys[i] if RELOAD else transposed(keys[i]))
        if not REVERSE:
            o = add_product(o, planes, load_planes(x.q, q_scale, token, column, K, FORMAT, True))

    source = recalled * unit * load_factor(factors, token, prepared.RECALL)
    v = load_tile(x.v, token, value, V, True)
    scores, scores_unit = load_matrix(x.matrices, token, FORMAT), load_scalar(factors, prepared.SCORES_UNIT, FORMAT)
    if REVERSE:
        source = _add_scaled(source, v, scores, scores_unit, FORMAT)
    elif v.dtype == tl.float32:
        source += v
    else:
        # Triton loads a 16-bit tile ahead only if a product takes it.
        source = tl.dot(v, tl.where(token[:, None] == token[None, :], 1.0, 0.0).to(v.dtype), source)
    inverse = load_matrix(prepared.after_scores(x.matrices, token, FORMAT), token, INVERSE_FORMAT)
    y = _add_scaled(zeros, source, inverse, load_scalar(factors, prepared.INVERSE_UNIT, FORMAT), FORMAT)

    read, written = load_factor(factors, token, prepared.READ), (y * load_factor(factors, token, prepared.WRITE),)
    if REVERSE:
        o, written = y * load_factor(factors, token, prepared.BETA), (written[0], v * read)
    else:
        o = _add_scaled(o * unit * read, y, scores, scores_unit, FORMAT)
    planes, unit = scaled_planes(written, FORMAT)
    next_state = ()
    # The next step starts with block 0, so on Hopper Triton waits for its product here, and thereby for all.
    for i in tl.static_range(len(state) - 1, -1, -1):
        column = tl.arange(0, KEYS) + i * KEYS
        rows = load_planes(x.k, k_scale, token, column, K, FORMAT, False) if RELOAD else keys[i]
        block = add_product(kept[i], planes[0], rows)
        if REVERSE:
            queries = load_planes(x.q, q_scale, token, column, K, FORMAT, False)
            block = add_product(block, planes[1], queries)
        if FORMAT != "bf16":
            # Tensor cores truncate their sums, so here the state itself is added last, outside the product.
            block = tl.fma(state[i], keep, tl.fma(state[i], tl.load(factors + prepared.CHANGE), block * unit))
        next_state = (block,) + next_state  # noqa: RUF005
    return o, y, next_state


@triton.jit
def carry(
    state: tl.tuple,
    x: Rows,
    factors: tl.tuple,
    saving: Saving,
    value: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    RELOAD: tl.constexpr,
    FORMAT: tl.constexpr,
    INVERSE_FORMAT: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tuple:
    """The state after the tokens from `begin` to `end`. `factors` are those of chunk 0, and the stride to the next."""
    token, chunks = tl.arange(0, CHUNK), tl.cdiv(end - begin, CHUNK)
    for step in tl.range(0, chunks, num_stages=STAGES):
        chunk = begin // CHUNK + (chunks - 1 - step if REVERSE else step)
        first = chunk * CHUNK
        if saving is not None:
            boundary = first + REVERSE * CHUNK
            slot = saved_slot(saving.edges, saving.sequence, saving.span, saving.tokens, boundary, _BLOCK)
            if (slot >= 0) & ((boundary % _BLOCK == 0) | (step == 0)):
                _save(saving, slot, state, value, K, V, FORMAT)
        q, k, v = from_token(x.q, first), from_token(x.k, first), from_token(x.v, first)
        here = Rows(q, k, v, from_token(x.matrices, first), x.o, x.solved)
        o, y, state = _step(
            state, here, factors[0] + chunk * factors[1], value, token, K, V, RELOAD, FORMAT, INVERSE_FORMAT, REVERSE
        )
        if x.o is not None:
            store_tile(from_token(x.o, first), token, value, o, V, True)
        if x.solved is not None:
            store_tile(from_token(x.solved, first), token, value, _saved(y, FORMAT), V, True)
    return state
