"""What a chunk needs besides the state, and the kernel that prepares it for every chunk at once.

docs/kernels.md has the equations. The reverse scan's matrices are stored transposed, so both scans multiply from the
right.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from deltaflux.device.gates import activate_gates, head_gates, inverse_norm, load_gates
from deltaflux.device.products import invert_triangle, product
from deltaflux.device.rows import Head, load_tile, row_squares, strided_head
from deltaflux.device.sequences import locate_block
from deltaflux.device.states import bfloat16_parts
from deltaflux.ops.delta_rule.kernel_arguments import STRIDES, VARYING, gate_arguments, strided_rows, unit_of
from deltaflux.ops.delta_rule.portable.config import Config, working_dtype
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import count_blocks


class Factors(NamedTuple):
    """Vectors with an entry for each token."""

    recall: tl.tensor  # For S K^T.
    read: tl.tensor  # For S Q^T, or in reverse for dO.
    write: tl.tensor  # For the solved tile, on its way to the state.
    beta: tl.tensor
    total: tl.tensor  # The sum of g over the chunk, as a scalar.


_FACTORS = tl.constexpr(len(Factors._fields))


@triton.jit
def gate_parts(g: tl.tensor, PRECISE: tl.constexpr) -> tl.tuple:
    """g as parts to be summed apart. Sums of multiples of 1/64 are exact, so differences survive strong decay."""
    if PRECISE:
        coarse = tl.floor(g * 64.0 + 0.5) * (1.0 / 64.0)
        return coarse, g - coarse
    else:
        return (g,)


@triton.jit
def add_key_products(
    products: tl.tuple,
    q: Head,
    k: Head,
    token: tl.tensor,
    column: tl.tensor,
    K: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add some columns' terms to K K^T, and to K Q^T or in reverse its transpose."""
    keys, transposed = load_tile(k, token, column, K), load_tile(k, token, column, K, True)
    if REVERSE:
        scores = product(load_tile(q, token, column, K), transposed, PRECISION)
    else:
        scores = product(keys, load_tile(q, token, column, K, True), PRECISION)
    return products[0] + product(keys, transposed, PRECISION), products[1] + scores


@triton.jit
def norm_factors(
    q: Head,
    gram: tl.tensor,
    token: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    KEYS: tl.constexpr,
    L2NORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What multiplies each key and each query. Normalisation never touches q or k: it goes into the factors."""
    key = tl.full(token.shape, 1.0, tl.float32)
    query = key
    if L2NORM:
        key = inverse_norm(tl.sum(tl.where(token[:, None] == token[None, :], gram, 0.0), 0))
        query = inverse_norm(row_squares(q, token, K, KEYS))
    return key, query * scale


@triton.jit
def chunk_tiles(
    products: tl.tuple,
    norms: tl.tuple,
    g: tl.tensor,
    beta: tl.tensor,
    PRECISE: tl.constexpr,
    INVERSE_PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, Factors]:
    """T in one part, P and the factors, from the results of `add_key_products` and `norm_factors`."""
    gram, scores, key, query = products + norms
    parts, between, before, after, total = gate_parts(g, PRECISE), 0.0, 0.0, 0.0, 0.0
    for i in tl.static_range(len(parts)):
        sums, whole = tl.cumsum(parts[i]), tl.sum(parts[i])
        between, before, after = sums[None, :] - sums[:, None] + between, sums + before, whole - sums + after
        total = whole + total
    row, column = tl.arange(0, g.shape[0])[:, None], tl.arange(0, g.shape[0])[None, :]
    since_start, until_end, strength = tl.exp2(before), tl.exp2(after), beta * key
    if REVERSE:
        decay = tl.where(row >= column, tl.exp2(-between), 0.0)
        scores *= decay * query[:, None] * key[None, :]
        factors = Factors(until_end * key, since_start * query, -since_start * strength, beta, total)
    else:
        decay = tl.where(row <= column, tl.exp2(between), 0.0)
        scores *= decay * strength[:, None] * query[None, :]
        factors = Factors(-since_start * key, since_start * query, until_end * strength, beta, total)
    joins = tl.where(row != column, -gram * key[None, :] * (decay * strength[:, None]), 0.0)
    return (invert_triangle(joins, INVERSE_PRECISION),), scores, factors


@triton.jit
def _matrix_pointers(matrices: tl.tensor, number: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """To the prepared P of one chunk of one head. T follows it, in bfloat16 as two parts, which similar keys need."""
    COUNT: tl.constexpr = 3 if matrices.dtype.element_ty == tl.bfloat16 else 2
    index = tl.arange(0, CHUNK)
    return matrices + number.to(tl.int64) * (COUNT * CHUNK * CHUNK) + index[:, None] * CHUNK + index[None, :]


@triton.jit
def load_matrices(matrices: tl.tensor, number: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """The parts of T, and P."""
    pointers = _matrix_pointers(matrices, number, CHUNK)
    inverse = (tl.load(pointers + CHUNK * CHUNK),)
    if matrices.dtype.element_ty == tl.bfloat16:
        inverse += (tl.load(pointers + 2 * CHUNK * CHUNK),)
    return inverse, tl.load(pointers)


@triton.jit
def load_factors(vectors: tl.tensor, number: tl.tensor, CHUNK: tl.constexpr) -> Factors:
    vectors += number.to(tl.int64) * (_FACTORS * CHUNK)
    x = vectors + tl.arange(0, CHUNK)
    total = tl.load(vectors + 4 * CHUNK)
    return Factors(tl.load(x), tl.load(x + CHUNK), tl.load(x + 2 * CHUNK), tl.load(x + 3 * CHUNK), total)


@triton.jit(do_not_specialize=(*STRIDES[:6], "sequences", *VARYING))
def triton_chunk_tiles(
    q: tl.tensor,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k: tl.tensor,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    matrices: tl.tensor,
    vectors: tl.tensor,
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
    L2NORM: tl.constexpr,
    BETA_RANGE: tl.constexpr,
    K_UNIT: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
    INVERSE_PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A program takes one chunk of one key head, with its value heads."""
    chunk, key_head = tl.program_id(0) // (heads // group), tl.program_id(0) % (heads // group)
    _, batch, start, length, first = locate_block(cu_seqlens, chunk, sequences, tokens, CHUNK)
    if first < length:
        span, token = (batch, start, length), first + tl.arange(0, CHUNK)
        queries = strided_head(q, (q_batch, q_token, q_head), span, key_head, K_UNIT)
        keys = strided_head(k, (k_batch, k_token, k_head), span, key_head, K_UNIT)
        products = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
        for column in tl.static_range(0, K, KEYS):
            columns = tl.arange(0, KEYS) + column
            products = add_key_products(products, queries, keys, token, columns, K, PRECISION, REVERSE)
        norms = norm_factors(queries, products[0], token, scale, K, KEYS, L2NORM)
        g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
        for head in range(key_head * group, (key_head + 1) * group):
            gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
            decay, strength = load_gates(gates, token, length)
            decay, strength = activate_gates(gates, decay, strength, token < length, A_log is not None, BETA_RANGE)
            inverse, scores, factors = chunk_tiles(
                products, norms, decay, strength, k.dtype.element_ty == tl.float32, INVERSE_PRECISION, REVERSE
            )
            pointers = _matrix_pointers(matrices, chunk * heads + head, CHUNK)
            tiles = (scores,) + (bfloat16_parts(inverse[0]) if matrices.dtype.element_ty == tl.bfloat16 else inverse)
            for i in tl.static_range(len(tiles)):
                tl.store(pointers + i * CHUNK * CHUNK, tiles[i])
            target = vectors + (chunk * heads + head).to(tl.int64) * (_FACTORS * CHUNK) + tl.arange(0, CHUNK)
            for i in tl.static_range(_FACTORS):
                tl.store(target + i * CHUNK, factors[i])


def plan(problem: Problem, config: Config, reverse: bool) -> Launch:
    """The launch's scratch holds the matrices and the vectors."""
    batch, tokens, heads, _ = problem.v.shape
    _, _, key_heads, keys = problem.k.shape
    chunks, size = count_blocks(problem.cu_seqlens, batch, tokens, config.chunk), config.chunk
    dtype = working_dtype(problem)
    matrices = problem.v.new_empty(chunks, heads, 3 if dtype == torch.bfloat16 else 2, size, size, dtype=dtype)
    vectors = problem.v.new_empty(chunks, heads, _FACTORS.value, size, dtype=torch.float32)
    inputs = (*strided_rows(problem.q), *strided_rows(problem.k))
    options = (bool(problem.use_qk_l2norm_in_kernel), problem.beta_range, unit_of(problem.k))
    return Launch(
        triton_chunk_tiles,
        programs=chunks * key_heads,
        arguments=(*inputs, matrices, vectors, problem.sequences, *gate_arguments(problem)),
        constants=(keys, *options, size, config.keys, config.precision, config.inverse_precision, reverse),
        warps=1,
        scratch=(matrices, vectors),
    )
