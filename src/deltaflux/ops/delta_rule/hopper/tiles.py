"""The tile role: the two 64 x 64 matrices of a chunk, which do not depend on the state."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from deltaflux.device.gates import inverse_norm
from deltaflux.device.hopper.chunks import CHUNK
from deltaflux.device.hopper.inverse import diagonal, diagonal_blocks, invert_upper, times_transpose
from deltaflux.device.hopper.layouts import BLOCKS, COLUMNS, LANES, PANEL, ROWS, SQUARE, upper_triangle
from deltaflux.device.hopper.rings import await_step, slot
from deltaflux.ops.delta_rule.hopper.buffers import Buffers

# Below the square of float16's smallest number, so it matters only for rows of zeros.
_TINY = gl.constexpr(2.0**-60)


@gluon.jit
def _row_squares(tile: gl.shared_memory_descriptor) -> gl.tensor:
    """Each row's sum of squares, as the diagonal of the product of each warp's rows with themselves."""
    rows = tile.load(gl.DotOperandLayout(0, PANEL, 2)).reshape(4, 16, tile.shape[1])
    return diagonal(times_transpose(rows, rows, gl.zeros([4, 16, 16], gl.float32, BLOCKS)))


@gluon.jit
def _prepare(buffers: Buffers, chunk: gl.tensor, scale: gl.tensor, L2NORM: gl.constexpr) -> None:
    dtype: gl.constexpr = buffers.k.dtype
    HALF: gl.constexpr = dtype == gl.float16
    zero = gl.zeros([CHUNK, CHUNK], gl.float32, SQUARE)
    one = gl.full([CHUNK], 1.0, gl.float32, ROWS)
    vectors = buffers.vectors
    q, k = slot(buffers.q, chunk), slot(buffers.k, chunk)

    q_squares = _row_squares(q) if L2NORM or HALF else one
    gram = warpgroup_mma(k, k.permute((1, 0)), zero, use_acc=False, is_async=True)
    scores = warpgroup_mma(k, q.permute((1, 0)), zero, use_acc=False, is_async=True)
    gate, beta = slot(vectors.gate, chunk).load(ROWS), slot(vectors.beta, chunk).load(ROWS)
    limit = slot(vectors.limit, chunk).load(ROWS)
    recall, read = slot(vectors.recall, chunk).load(ROWS), slot(vectors.read, chunk).load(ROWS)
    write = slot(vectors.write, chunk).load(ROWS)
    gram, scores = warpgroup_mma_wait(0, deps=[gram, scores])

    # Normalisation never touches q or k: it goes into the factors of the products.
    k_squares = diagonal(diagonal_blocks(gram))
    key = inverse_norm(k_squares) if L2NORM else one
    query = inverse_norm(q_squares) if L2NORM else one
    scores_row, scores_column = beta * key * scale, query
    if HALF:
        # P holds cosines, which float16 can represent, and the scan role puts the sizes back.
        scores_row, scores_column = gl.rsqrt(k_squares + _TINY), gl.rsqrt(q_squares + _TINY)
        slot(vectors.mix, chunk).store(beta * key * scale / scores_row)
        slot(vectors.output, chunk).store(query / scores_column)
    else:
        slot(vectors.limit, chunk).store(limit - k_squares * key * key)
    if L2NORM:
        slot(vectors.key, chunk).store(key)
        slot(vectors.recall, chunk).store(recall * key)
        slot(vectors.write, chunk).store(write * key)
    if L2NORM or HALF:
        slot(vectors.query, chunk).store(scores_column)
        slot(vectors.read, chunk).store(read * scores_column)

    decay = upper_triangle(gl.exp2(slot(vectors.gate, chunk).load(COLUMNS)[None, :] - gate[:, None]))
    n = gram * (decay * (-beta * key)[:, None])
    scores *= decay * scores_row[:, None]
    if L2NORM:
        n *= slot(vectors.key, chunk).load(COLUMNS)[None, :]
    if L2NORM or HALF:
        scores *= slot(vectors.query, chunk).load(COLUMNS)[None, :]
    tame = True if HALF else gl.min(slot(vectors.limit, chunk).load(LANES).to(gl.int32, bitcast=True), 0) >= 0
    await_step(buffers.done, chunk - buffers.inverse.shape[0])
    slot(buffers.scores, chunk).store(scores.to(dtype))

    # Similar keys need float16's precision; only a state that grows needs bfloat16's range.
    if tame:
        invert_upper(n, slot(buffers.inverse, chunk), gl.float16)
    else:
        invert_upper(n, slot(buffers.inverse, chunk), gl.bfloat16)


@gluon.jit
def tile_role(
    buffers: Buffers, length: gl.tensor, scale: gl.tensor, FIRST: gl.constexpr, STEP: gl.constexpr, L2NORM: gl.constexpr
) -> None:
    """Write T and P for chunks FIRST, FIRST + STEP, and so on."""
    for chunk in range(FIRST, gl.cdiv(length, CHUNK), STEP):
        await_step(buffers.loaded, chunk)
        _prepare(buffers, chunk, scale, L2NORM)
        fence_async_shared()
        mbarrier.arrive(slot(buffers.ready, chunk))
