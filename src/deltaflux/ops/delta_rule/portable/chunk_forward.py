"""The chunked forward pass as one Triton kernel.

A program carries some value columns of one head's state through one sequence. docs/kernels.md has the equations.
Everything is transposed, with tokens along columns, so that the state is the left operand of its products and
can stay in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import activate_gates, decay_parts, head_gates, inverse_norm, load_gates, split_sums
from deltaflux.device.products import invert_triangle, product
from deltaflux.device.sequences import sequence_bounds
from deltaflux.device.states import state_pointers
from deltaflux.ops.delta_rule.kernel_arguments import VARYING, shared_arguments, shared_constants
from deltaflux.ops.delta_rule.portable.config import Config
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.launch import Launch, with_aligned_rows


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
    PRECISION: tl.constexpr,
    INVERSE_PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One chunk: its output [V, C] and the next state [V, K], from q and k [C, K] and v [V, C]."""
    index = tl.arange(0, g.shape[0])
    row, column = index[:, None], index[None, :]
    coarse, fine = split_sums(g)
    coarse_total, fine_total = tl.sum(coarse), tl.sum(fine)
    coarse, fine = tl.cumsum(coarse), tl.cumsum(fine)
    between = (coarse[None, :] - coarse[:, None]) + (fine[None, :] - fine[:, None])
    decay = tl.where(row <= column, tl.exp2(between), 0.0)
    read = tl.exp2(coarse + fine)
    write = tl.exp2((coarse_total - coarse) + (fine_total - fine))

    # Normalisation never touches q or k: it goes into the factors of the products.
    gram, scores = product(k, k.T, PRECISION), product(k, q.T, PRECISION)
    recall, query = read, scale
    if L2NORM:
        key = inverse_norm(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1))
        query = scale * inverse_norm(tl.sum(q.to(tl.float32) * q.to(tl.float32), 1))[None, :]
        gram, beta, recall = gram * key[None, :], beta * key, read * key
    decay *= beta[:, None]
    inverse = invert_triangle(tl.where(row < column, -gram * decay, 0.0), INVERSE_PRECISION)

    y = product(v.to(tl.float32) - product(state, k.T, PRECISION) * recall[None, :], inverse, PRECISION)
    o = (product(state, q.T, PRECISION) * read[None, :] + product(y, scores * decay, PRECISION)) * query
    keep, change = decay_parts(coarse_total + fine_total)
    # Tensor cores truncate their sums, so the state itself is added last, outside the product.
    return o, tl.fma(state, keep, state * change + product(y * (write * beta)[None, :], k, PRECISION))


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

    state = tl.zeros([VALUES, KEYS], tl.float32)
    if initial_state is not None:
        source, inside = state_pointers(initial_state, chain, value, key, K, V, V_FIRST)
        state = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    for first in range(0, length, CHUNK):
        token = first + tl.arange(0, CHUNK)
        present, row = token < length, token.to(tl.int64)[:, None]
        has_key, has_value = present[:, None] & (key < K)[None, :], present[:, None] & (value < V)[None, :]
        q_c = tl.load(q + row * q_token * K_UNIT + key[None, :], mask=has_key, other=0.0)
        k_c = tl.load(k + row * k_token * K_UNIT + key[None, :], mask=has_key, other=0.0)
        v_c = tl.load(v + row * v_token * V_UNIT + value[None, :], mask=has_value, other=0.0)
        g_c, beta_c = load_gates(gates, token, length)
        g_c, beta_c = activate_gates(gates, g_c, beta_c, present, A_log is not None, BETA_RANGE)
        o_c, state = _step(state, q_c, k_c, v_c.T, g_c, beta_c, scale, L2NORM, PRECISION, INVERSE_PRECISION)
        tl.store(o + row * heads * V + value[None, :], o_c.to(o.dtype.element_ty).T, mask=has_value)
    if final_state is not None:
        target, inside = state_pointers(final_state, chain, value, key, K, V, V_FIRST)
        tl.store(target, state, mask=inside)


def _unit(x: Tensor) -> int:
    """The alignment of dense rows, in elements, up to 16 bytes."""
    return min(x.shape[3] & -x.shape[3], 16 // x.element_size())


def _rows(x: Tensor, unit: int) -> tuple[Tensor, int, int, int]:
    x, batch, token, head = with_aligned_rows(x, unit)
    return x, batch // unit, token // unit, head // unit


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, config: Config) -> Launch:
    _, _, heads, values = o.shape
    k_unit, v_unit = _unit(problem.k), _unit(problem.v)
    inputs = (*_rows(problem.q, k_unit), *_rows(problem.k, k_unit), *_rows(problem.v, v_unit))
    blocks = (config.chunk, config.keys, config.values, config.precision, config.inverse_precision)
    return Launch(
        triton_chunk_forward,
        programs=problem.sequences * heads * -(-values // config.values),
        arguments=(*inputs, o, *shared_arguments(problem, final_state)),
        constants=(*shared_constants(problem), k_unit, v_unit, *blocks),
        warps=config.warps,
        stages=config.stages,
    )
