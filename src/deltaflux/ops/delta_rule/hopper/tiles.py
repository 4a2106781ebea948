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
from deltaflux.device.hopper.chunks import CHUNK, clear_rows
from deltaflux.device.hopper.compat import barrier
from deltaflux.device.hopper.inverse import diagonal, diagonal_blocks, invert_upper
from deltaflux.device.hopper.layouts import COLUMNS, LANES, ROWS, SQUARE, accumulator, upper_triangle
from deltaflux.device.hopper.rings import await_step, slot
from deltaflux.ops.delta_rule.hopper.buffers import Buffers

# Below the square of float16's smallest number, so it matters only for rows of zeros.
_TINY = gl.constexpr(2.0**-60)


@gluon.jit
def _row_squares(tile: gl.shared_memory_descriptor) -> gl.tensor:
    """Each row's sum of squares. A warp-level product would take fewer instructions, but waits behind every wgmma."""
    rows = tile.load(accumulator(tile.shape[1])).to(gl.float32)
    return gl.convert_layout(gl.sum(rows * rows, 1), ROWS, assert_trivial=True)


@gluon.jit
def _prepare(
    buffers: Buffers,
    chunk: gl.tensor,
    length: gl.tensor,
    scale: gl.tensor,
    L2NORM: gl.constexpr,
    inverse_dtype: gl.constexpr,
) -> None:
    """Write T, P and the scan's vectors."""
    dtype: gl.constexpr = buffers.k.dtype
    HALF: gl.constexpr = dtype == gl.float16
    zero = gl.zeros([CHUNK, CHUNK], gl.float32, SQUARE)
    one = gl.full([CHUNK], 1.0, gl.float32, ROWS)
    vectors = buffers.vectors
    q, k = slot(buffers.q, chunk), slot(buffers.k, chunk)

    await_step(buffers.loaded, chunk)
    count = length - chunk * CHUNK
    if count < CHUNK:
        # A stray row of q spoils only its own output, which is never stored.
        clear_rows(k, count)
        for i in gl.static_range(len(buffers.v)):
            clear_rows(slot(buffers.v[i], chunk), count)
        fence_async_shared()
        barrier()
    gate, total = slot(vectors.gate, chunk).load(ROWS), slot(vectors.total, chunk).load(ROWS)
    beta = slot(vectors.beta, chunk).load(ROWS)
    # Normalisation never touches q or k: it goes into the factors of the products.
    scores_column = one
    if L2NORM or HALF:
        q_squares = _row_squares(q)
        scores_column = gl.rsqrt(q_squares + _TINY) if HALF else inverse_norm(q_squares)
        slot(vectors.query, chunk).store(scores_column)
        if HALF:
            slot(vectors.output, chunk).store((inverse_norm(q_squares) if L2NORM else one) / scores_column)
    gram = warpgroup_mma(k, k.permute((1, 0)), zero, use_acc=False, is_async=True)
    scores = warpgroup_mma(k, q.permute((1, 0)), zero, use_acc=False, is_async=True)
    gram = warpgroup_mma_wait(1, deps=[gram])

    k_squares = diagonal(diagonal_blocks(gram))
    key = inverse_norm(k_squares) if L2NORM else one
    strength = beta * key
    scores_row = strength * scale
    if HALF:
        # P holds cosines, which float16 can represent, and the scan role puts the sizes back.
        scores_row = gl.rsqrt(k_squares + _TINY)
        slot(vectors.mix, chunk).store(strength * scale / scores_row)
    if L2NORM:
        slot(vectors.key, chunk).store(key)
    slot(vectors.recall, chunk).store(gl.exp2(gate) * key * -1.0)
    slot(vectors.read, chunk).store(gl.exp2(gate) * scores_column * scale)
    slot(vectors.write, chunk).store(gl.exp2(total - gate) * strength)

    gates = slot(vectors.gate, chunk).load(COLUMNS)
    scores = warpgroup_mma_wait(0, deps=[scores])
    decay = upper_triangle(gl.exp2(gates[None, :] - gate[:, None]))
    n = gram * (decay * (strength * -1.0)[:, None])
    scores *= decay * scores_row[:, None]
    if L2NORM:
        n *= slot(vectors.key, chunk).load(COLUMNS)[None, :]
    if L2NORM or HALF:
        scores *= slot(vectors.query, chunk).load(COLUMNS)[None, :]
    if buffers.inverse.shape[0] < buffers.k.shape[0]:
        await_step(buffers.done, chunk - buffers.inverse.shape[0])
    slot(buffers.scores, chunk).store(scores.to(dtype))
    inverse, check = invert_upper(n, slot(buffers.inverse, chunk), inverse_dtype)
    if inverse_dtype != dtype:
        slot(vectors.overflow, chunk).store(check * 0.0)
    slot(buffers.inverse, chunk).store(inverse.to(dtype))
    fence_async_shared()


@gluon.jit
def tile_role(
    buffers: Buffers, length: gl.tensor, scale: gl.tensor, FIRST: gl.constexpr, STEP: gl.constexpr, L2NORM: gl.constexpr
) -> None:
    """Prepare chunks FIRST, FIRST + STEP, and so on.

    Similar keys need an inverse with float16's precision. Only a state that grows token after token needs
    bfloat16's range, so bfloat16 inputs change over when a chunk overflows.
    """
    dtype: gl.constexpr = buffers.k.dtype
    chunk, chunks = gl.to_tensor(FIRST), gl.cdiv(length, CHUNK)
    if dtype != gl.float16:
        fits = gl.to_tensor(True)
        while fits & (chunk < chunks):
            _prepare(buffers, chunk, length, scale, L2NORM, gl.float16)
            fits = gl.max(slot(buffers.vectors.overflow, chunk).load(LANES).to(gl.int32, bitcast=True), 0) <= 0
            mbarrier.arrive(slot(buffers.ready, chunk), pred=fits)
            chunk += gl.where(fits, STEP, 0)
    for later in range(chunk, chunks, STEP):
        _prepare(buffers, later, length, scale, L2NORM, dtype)
        mbarrier.arrive(slot(buffers.ready, later))
