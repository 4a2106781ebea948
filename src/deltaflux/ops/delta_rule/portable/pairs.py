"""The first gradient kernel: what passes between the tokens of one block. `gradients` has the equations."""

import triton
import triton.language as tl

from deltaflux.device.gates import activate_gates, head_gates, inverse_norm, load_gates
from deltaflux.device.planes import add_product, to_planes
from deltaflux.device.products import accumulate, operand
from deltaflux.device.rows import dense_head, load_tile, row_squares, strided_head
from deltaflux.device.sequences import locate_block
from deltaflux.ops.delta_rule.kernel_arguments import STRIDES, VARYING
from deltaflux.ops.delta_rule.portable.config import BLOCK
from deltaflux.ops.delta_rule.portable.tiles import gate_sums

_BLOCK = tl.constexpr(BLOCK)
# A block's vectors for each value head: the factors of dO S, Z S and Y D, its decay, and the norms' factors.
READ, RECALL, WRITE, DECAY, QUERY, KEY, VECTORS = map(tl.constexpr, range(7))


@triton.jit
def _crossing(paths: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """For each token t, the sum of the entries that have one index before t and the other not.

    On similar keys they cancel, so for float32 a third plane brings them to 24 bits.
    """
    index = tl.arange(0, _BLOCK)
    before = index[:, None] < index[None, :]
    planes, zeros = to_planes(paths, "bf16x2"), tl.zeros_like(paths)
    early, late = tl.where(before, 1.0, 0.0).to(tl.bfloat16), tl.where(before, 0.0, 1.0).to(tl.bfloat16)
    earlier, later = zeros, zeros
    if PRECISE:
        rest = (paths - planes[0].to(tl.float32) - planes[1].to(tl.float32)).to(tl.bfloat16)
        earlier, later = tl.dot(rest, early), tl.dot(rest, late)
    return tl.sum(tl.where(before, add_product(later, planes, (late,)), add_product(earlier, planes, (early,))), 0)


@triton.jit(do_not_specialize=(*STRIDES, "sequences", *VARYING))
def triton_chunk_pairs(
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
    beta_parts: tl.tensor,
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
    K_UNIT: tl.constexpr,
    V_UNIT: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """A program takes one block of one key head, and sums F and E + E^T over its value heads.

    One square holds two triangles: F and Q K^T from the diagonal down, and E^T and K K^T above it.
    """
    PRECISE: tl.constexpr = k.dtype.element_ty == tl.float32
    block, key_head = tl.program_id(0) // (heads // group), tl.program_id(0) % (heads // group)
    _, batch, start, length, first = locate_block(cu_seqlens, block, sequences, tokens, _BLOCK)
    if first >= length:
        return
    start, length = start + first, length - first
    span, sizes, token = (batch, start, length), (tokens, heads), tl.arange(0, _BLOCK)
    row, column = token[:, None], token[None, :]
    queries = strided_head(q, (q_batch, q_token, q_head), span, key_head, K_UNIT)
    keys = strided_head(k, (k_batch, k_token, k_head), span, key_head, K_UNIT)
    zeros = tl.zeros([_BLOCK, _BLOCK], tl.float32)
    scores, gram, weights = zeros, zeros, zeros
    for first_key in range(0, K, COLUMNS):
        columns = tl.arange(0, COLUMNS) + first_key
        tile = load_tile(keys, token, columns, K)
        scores = accumulate(scores, load_tile(queries, token, columns, K), tile.T, PRECISION)
        gram = accumulate(gram, tile, tile.T, PRECISION)
    products = tl.where(row >= column, scores, gram)
    query = tl.full([_BLOCK], 1.0, tl.float32)
    key = query
    if L2NORM:
        query, key = inverse_norm(row_squares(queries, token, K, 32)), inverse_norm(row_squares(keys, token, K, 32))

    g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
    for head in tl.range(key_head * group, (key_head + 1) * group, disable_licm=True):
        gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
        decay, strength = load_gates(gates, token, length)
        upstream = strided_head(grad_o, (v_batch, v_token, v_head), span, head, V_UNIT)
        f, e = zeros, zeros
        for first_value in range(0, V, COLUMNS):
            value = tl.arange(0, COLUMNS) + first_value
            solved = load_tile(dense_head(y, sizes, span, head, V), token, value, V)
            e = accumulate(e, solved, load_tile(dense_head(z, sizes, span, head, V), token, value, V, True), PRECISION)
            f = accumulate(f, load_tile(upstream, token, value, V), solved.T, PRECISION)
        decay, strength = activate_gates(gates, decay, strength, token < length, A_log is not None, BETA_RANGE)
        between, before, after, total = gate_sums(decay, PRECISE)
        strength, read = strength * key, query * scale
        terms = tl.where(row >= column, f * read[:, None], -e * strength[:, None])
        terms *= tl.exp2(tl.where(row >= column, -between, between)) * strength[None, :]
        weights += terms

        number = block.to(tl.int64) * heads + head
        tl.store(beta_parts + number * _BLOCK + token, tl.sum(tl.where(row == column, e, 0.0), 1))
        tl.store(g_parts + number * (TERMS * _BLOCK) + token, _crossing(terms * products, PRECISE))
        since_start = tl.exp2(before)
        factors = since_start * read, -since_start * strength, tl.exp2(after) * strength, tl.exp2(total), query, key
        for i in tl.static_range(VECTORS):
            tl.store(vectors + (number * VECTORS + i) * _BLOCK + token, factors[i])
    target = matrices + tl.program_id(0).to(tl.int64) * (2 * _BLOCK * _BLOCK) + row * _BLOCK + column
    weights = operand(weights, "tf32" if PRECISION == "rounded" else PRECISION)
    tl.store(target, tl.where(row >= column, weights, 0.0))
    tl.store(target + _BLOCK * _BLOCK, tl.where(row < column, weights, tl.where(row > column, weights.T, 0.0)))
