"""The kernel that prepares, for every chunk at once, what a scan needs besides the state.

docs/kernels.md has the equations. The reverse scan's matrices are stored transposed, so both scans multiply from the
right.
"""

import triton
import triton.language as tl

from deltaflux.device.gates import activate_gates, decay_parts, head_gates, inverse_norm, load_gates
from deltaflux.device.planes import add_product, scaled_planes, unit_and_inverse
from deltaflux.device.rows import Head, row_squares, strided_head
from deltaflux.device.sequences import locate_block
from deltaflux.ops.delta_rule.kernel_arguments import STRIDES, VARYING, gate_arguments, strided_rows, unit_of
from deltaflux.ops.delta_rule.portable.config import Config, Formats, choose_precision
from deltaflux.ops.delta_rule.portable.inverse import invert_triangle
from deltaflux.ops.delta_rule.portable.prepared import (
    Prepared,
    count_factors,
    is_rescaled,
    load_planes,
    matrix_rows,
    store_factors,
    store_matrices,
)
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch

_RESIDENT = 8  # Programs that a processor runs at once.


@triton.jit
def gate_sums(g: tl.tensor, PRECISE: tl.constexpr) -> tl.tuple:
    """With G the running sum of g: G_j - G_i at [i, j], G, G_last - G and G_last.

    If PRECISE, multiples of 1/64 are summed apart. Their sums are exact, so differences survive strong decay.
    """
    coarse = tl.floor(g * 64.0 + 0.5) * (1.0 / 64.0)
    parts, between, before, after, total = (coarse, g - coarse) if PRECISE else (g,), 0.0, 0.0, 0.0, 0.0
    for i in tl.static_range(len(parts)):
        sums, whole = tl.cumsum(parts[i]), tl.sum(parts[i])
        between, before, after = sums[None, :] - sums[:, None] + between, sums + before, whole - sums + after
        total = whole + total
    return between, before, after, total


@triton.jit
def _key_products(
    q: Head,
    k: Head,
    token: tl.tensor,
    K: tl.constexpr,
    KEYS: tl.constexpr,
    L2NORM: tl.constexpr,
    FORMAT: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """K K^T, and K Q^T or in reverse its transpose, of the planes. Then what multiplies each row of the planes, and
    what multiplies each row of the inputs to give the planes, both for q and k.

    Normalisation never touches q or k: it goes into the first of those.
    """
    query = tl.full(token.shape, 1.0, tl.float32)
    key, q_scale, k_scale = query, query, query
    RESCALED: tl.constexpr = is_rescaled(k.first.dtype.element_ty, FORMAT)
    if RESCALED or L2NORM:
        q_squares = row_squares(q, token, K, KEYS)
    if RESCALED:
        k_squares = row_squares(k, token, K, KEYS)
        query, q_scale = unit_and_inverse(tl.maximum(tl.sqrt(q_squares), 2.0**-60))
        key, k_scale = unit_and_inverse(tl.maximum(tl.sqrt(k_squares), 2.0**-60))
    gram = tl.zeros([token.shape[0], token.shape[0]], tl.float32)
    scores = gram
    for first in range(0, K, KEYS):
        column = tl.arange(0, KEYS) + first
        keys = load_planes(k, k_scale, token, column, K, FORMAT, False)
        flipped = load_planes(k, k_scale, token, column, K, FORMAT, True)
        queries = load_planes(q, q_scale, token, column, K, FORMAT, not REVERSE)
        gram = add_product(gram, keys, flipped)
        scores = add_product(scores, queries, flipped) if REVERSE else add_product(scores, keys, queries)
    if L2NORM:
        if not RESCALED:
            k_squares = tl.sum(tl.where(token[:, None] == token[None, :], gram, 0.0), 0)
        query, key = query * inverse_norm(q_squares), key * inverse_norm(k_squares)
    return (gram, scores), (query, key), (q_scale, k_scale)


@triton.jit
def _chunk_tiles(
    products: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    g: tl.tensor,
    beta: tl.tensor,
    PRECISE: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tuple, tl.tensor]:
    """T, P, the first three vectors of the factors, and the sum of g."""
    gram, scores = products
    between, before, after, total = gate_sums(g, PRECISE)
    row, column = tl.arange(0, g.shape[0])[:, None], tl.arange(0, g.shape[0])[None, :]
    since_start, until_end, strength = tl.exp2(before), tl.exp2(after), beta * key
    if REVERSE:
        decay = tl.where(row >= column, tl.exp2(-between), 0.0)
        scores = scores * key[None, :] * (decay * query[:, None])
        vectors = until_end * key, since_start * query, -since_start * strength
    else:
        decay = tl.where(row <= column, tl.exp2(between), 0.0)
        scores = scores * query[None, :] * (decay * strength[:, None])
        vectors = -since_start * key, since_start * query, until_end * strength
    joins = tl.where(row != column, -gram * key[None, :] * (decay * strength[:, None]), 0.0)
    return invert_triangle(joins, PRECISION, REVERSE)[0], scores, vectors, total


@triton.jit(do_not_specialize=(*STRIDES[:6], "sequences", "share", *VARYING))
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
    factors: tl.tensor,
    sequences: tl.int32,
    share: tl.int32,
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
    COPIES: tl.constexpr,
    FORMAT: tl.constexpr,
    INVERSE_FORMAT: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A program takes one chunk of `share` value heads, which have the same key head."""
    PRECISE: tl.constexpr = k.dtype.element_ty == tl.float32
    SIZE: tl.constexpr = count_factors(CHUNK, k.dtype.element_ty, FORMAT, REVERSE)
    chunk, first_head = tl.program_id(0) // (heads // share), tl.program_id(0) % (heads // share) * share
    _, batch, start, length, first = locate_block(cu_seqlens, chunk, sequences, tokens, CHUNK)
    if first >= length:
        return
    start, length = start + first, length - first
    span, token = (batch, start, length), tl.arange(0, CHUNK)
    queries = strided_head(q, (q_batch, q_token, q_head), span, first_head // group, K_UNIT)
    keys = strided_head(k, (k_batch, k_token, k_head), span, first_head // group, K_UNIT)
    products, norms, scales = _key_products(queries, keys, token, K, KEYS, L2NORM, FORMAT, REVERSE)
    g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
    for head in tl.range(first_head, first_head + share, num_stages=1, disable_licm=True):
        gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
        decay, strength = load_gates(gates, token, length)
        decay, strength = activate_gates(gates, decay, strength, token < length, A_log is not None, BETA_RANGE)
        inverse, scores, vectors, total = _chunk_tiles(
            products, norms[0] * scale, norms[1], decay, strength, PRECISE, PRECISION, REVERSE
        )
        inverses, inverse_unit = scaled_planes((inverse,), INVERSE_FORMAT, None)
        planes, scores_unit = scaled_planes((scores,), FORMAT, None)
        rows = matrix_rows(matrices, (tokens, heads), span, head, 0, CHUNK, COPIES, FORMAT, INVERSE_FORMAT)
        store_matrices(rows, token, planes[0] + inverses[0], COPIES)
        keep, change = decay_parts(total)
        scalars = (keep + change if FORMAT == "bf16" else keep, change, inverse_unit, scores_unit)
        vectors += ((strength,) if REVERSE else ()) + (scales if is_rescaled(k.dtype.element_ty, FORMAT) else ())
        store_factors(factors + (chunk.to(tl.int64) * heads + head) * SIZE, token, scalars, vectors)


def plan(problem: Problem, prepared: Prepared, config: Config, formats: Formats, reverse: bool, gpu: Gpu) -> Launch:
    (chunks, heads, _), (_, _, key_heads, keys) = prepared.factors.shape, problem.k.shape
    share = heads // key_heads if chunks * heads > _RESIDENT * gpu.processors else 1
    inputs = (*strided_rows(problem.q), *strided_rows(problem.k))
    options = (bool(problem.use_qk_l2norm_in_kernel), problem.beta_range, unit_of(problem.k))
    sizes = (
        config.chunk,
        32 if problem.k.element_size() == 4 else min(config.keys, 64),
        choose_precision(problem, gpu),
    )
    return Launch(
        triton_chunk_tiles,
        programs=chunks * heads // share,
        arguments=(*inputs, *prepared[:2], problem.sequences, share, *gate_arguments(problem)),
        constants=(keys, *options, *sizes, prepared.copies, *formats, reverse),
        warps=1,
        scratch=prepared.scratch,
    )
