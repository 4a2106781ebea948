"""The tile role: the two 64 x 64 matrices of a chunk, which do not depend on the state."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from deltaflux.device.gates import inverse_norm, is_tiny
from deltaflux.device.hopper.chunks import CHUNK, chunk_of
from deltaflux.device.hopper.inverse import diagonal, diagonal_blocks, invert_upper
from deltaflux.device.hopper.layouts import COLUMNS, ROWS, SQUARE, rounded, row_squares, upper_triangle
from deltaflux.device.hopper.rings import await_step, slot
from deltaflux.ops.delta_rule.hopper.buffers import Buffers

# Below the square of float16's smallest number, so it matters only for rows of zeros.
_TINY = gl.constexpr(2.0**-60)
# Every warp holds a whole vector of 128, so that a reduction needs no barrier.
_LANES = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


@gluon.jit
def _prepare(
    buffers: Buffers,
    step: gl.tensor,
    length: gl.tensor,
    scale: gl.tensor,
    L2NORM: gl.constexpr,
    REVERSE: gl.constexpr,
    SUMMARY: gl.constexpr,
    inverse_dtype: gl.constexpr,
    CHECK: gl.constexpr,
    AGAIN: gl.constexpr = False,
) -> None:
    """Write T, P and the scan's vectors. With CHECK, also whether T overflowed, in which case it comes AGAIN."""
    dtype: gl.constexpr = buffers.k.dtype
    SCORES: gl.constexpr = REVERSE or not SUMMARY
    HALF: gl.constexpr = dtype == gl.float16 and SCORES
    zero = gl.zeros([CHUNK, CHUNK], gl.float32, SQUARE)
    one = gl.full([CHUNK], 1.0, gl.float32, ROWS)
    vectors = buffers.vectors
    q, k = slot(buffers.q, step), slot(buffers.k, step)

    await_step(buffers.loaded, step)
    mbarrier.wait(buffers.cleared.index(0), 0, pred=chunk_of(step, length, REVERSE) == length // CHUNK)
    gate, total = slot(vectors.gate, step).load(ROWS), slot(vectors.total, step).load(ROWS)
    beta = slot(vectors.beta, step).load(ROWS)
    gram = warpgroup_mma(k, k.permute((1, 0)), zero, use_acc=False, is_async=True)
    if SCORES:
        scores = warpgroup_mma(k, q.permute((1, 0)), zero, use_acc=False, is_async=True)
    # Normalisation never touches q or k: it goes into the factors of the products.
    scores_column = one
    if SCORES and (L2NORM or HALF):
        q_squares = row_squares(q)
        scores_column = gl.rsqrt(q_squares + _TINY) if HALF else inverse_norm(q_squares)
        slot(vectors.query, step).store(scores_column if HALF else scores_column * scale)
        if HALF:
            slot(vectors.output, step).store((inverse_norm(q_squares) if L2NORM else one) / scores_column)
    gram = warpgroup_mma_wait(1 if SCORES else 0, deps=[gram])

    k_squares = diagonal(diagonal_blocks(gram))
    key = inverse_norm(k_squares) if L2NORM else one
    strength = beta * key
    if HALF:
        # P holds cosines, which float16 can represent, and the scan role puts the sizes back.
        scores_row = gl.rsqrt(k_squares + _TINY)
        slot(vectors.mix, step).store(strength * scale / scores_row)
    if L2NORM or REVERSE:
        slot(vectors.key, step).store(strength if REVERSE else key)
    since_start, until_end = gl.exp2(gate), gl.exp2(total - gate)
    slot(vectors.recall, step).store(until_end * key if REVERSE else since_start * key * -1.0)
    slot(vectors.write, step).store(since_start * strength * -1.0 if REVERSE else until_end * strength)
    if SCORES:
        slot(vectors.read, step).store(since_start * scores_column * scale)
    if REVERSE and not SUMMARY:
        slot(vectors.output, step).store(gl.where(is_tiny(beta), 1.0, beta))

    # In reverse, beta multiplies the columns of the triangle, and not its rows.
    gates = slot(vectors.gate, step).load(COLUMNS)
    if SCORES:
        scores = warpgroup_mma_wait(0, deps=[scores])
    decay = gl.exp2(gates[None, :] - gate[:, None])  # Below the diagonal it may overflow, and is dropped.
    weights = decay * (key if REVERSE else strength)[:, None]
    n = gram * weights * -1.0
    if L2NORM or REVERSE:
        n *= slot(vectors.key, step).load(COLUMNS)[None, :]
    if SCORES:
        scores *= decay * scores_row[:, None] if HALF else weights
        scores *= slot(vectors.query, step).load(COLUMNS)[None, :] if L2NORM or HALF else scale
    if SCORES:
        scores = upper_triangle(rounded(scores, dtype))
    n = rounded(n, inverse_dtype)
    if buffers.inverse.shape[0] < buffers.k.shape[0]:
        await_step(buffers.done, step - buffers.inverse.shape[0])
    if SCORES:
        slot(buffers.scores, step).store(scores)
    inverse, check = invert_upper(n, slot(buffers.inverse, step))
    if not AGAIN:
        # Warp-level products wait while any wgmma runs, so the scan roles start only after the last of them.
        mbarrier.arrive(slot(buffers.ready, step))
    if CHECK:
        slot(buffers.overflow, step).store(check * 0.0)
    slot(buffers.inverse, step).store(inverse.to(dtype))
    fence_async_shared()


@gluon.jit
def tile_role(
    buffers: Buffers,
    length: gl.tensor,
    scale: gl.tensor,
    BOUNDED: gl.constexpr,
    FIRST: gl.constexpr,
    STEP: gl.constexpr,
    L2NORM: gl.constexpr,
    REVERSE: gl.constexpr,
    SUMMARY: gl.constexpr,
) -> None:
    """Prepare steps FIRST, FIRST + STEP, and so on.

    Similar keys need an inverse with float16's precision. Only a state that grows token after token needs
    bfloat16's range, so a chunk of bfloat16 that overflows is prepared again. With BOUNDED, none can.
    """
    dtype: gl.constexpr = buffers.k.dtype
    step, steps = gl.to_tensor(FIRST), gl.cdiv(length, CHUNK)
    if dtype == gl.float16 or BOUNDED:
        for each in range(step, steps, STEP):
            _prepare(buffers, each, length, scale, L2NORM, REVERSE, SUMMARY, gl.float16, False)
            mbarrier.arrive(slot(buffers.inverted, each))
    else:
        while step < steps:
            fits = gl.to_tensor(True)
            while fits & (step < steps):
                _prepare(buffers, step, length, scale, L2NORM, REVERSE, SUMMARY, gl.float16, True)
                fits = gl.max(slot(buffers.overflow, step).load(_LANES).to(gl.int32, bitcast=True), 0) <= 0
                mbarrier.arrive(slot(buffers.inverted, step), pred=fits)
                step += gl.where(fits, STEP, 0)
            if not fits:
                _prepare(buffers, step, length, scale, L2NORM, REVERSE, SUMMARY, dtype, False, True)
                mbarrier.arrive(slot(buffers.inverted, step))
                step += STEP
