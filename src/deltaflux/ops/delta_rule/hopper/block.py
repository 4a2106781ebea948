"""One pass of the gradient kernel: 128 value columns of one head, in one block of 128 tokens.

`portable.gradients` has the equations. Here dg comes from the products of q and k with each head's own terms of dq
and dk. The diagonal of F would only cancel in those, and under strong decay drown them, so it is kept apart.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from deltaflux.device.hopper.chunks import clear_rows
from deltaflux.device.hopper.compat import barrier, tma_load
from deltaflux.device.hopper.layouts import widen
from deltaflux.device.hopper.scheduling import always, first_group_leads, second_group_follows, varying

BLOCK = gl.constexpr(128)


@gluon.constexpr_function
def _tile_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, columns, 16])


TILE = gl.constexpr(_tile_layout(128))
ROWS = gl.constexpr(gl.SliceLayout(1, TILE.value))
Y, GRAD_V, GRAD_O, STATE, GRAD_STATE, Q, K = map(gl.constexpr, range(7))
"""The tiles, each [128, 128]."""
_E, _F = STATE, GRAD_STATE  # They overwrite these.


class Block(NamedTuple):
    """The first four have an entry for each tile."""

    tiles: gl.tuple  # Each is a stack of one.
    loaded: gl.tuple
    sources: gl.tuple
    origins: gl.tuple  # Its first two coordinates in its source.
    count: gl.tensor  # Of tokens. Later rows may hold NaN.


class Vectors(NamedTuple):
    gate: gl.shared_memory_descriptor  # The running sum of g.
    # What multiplies the rows of Y, dV and dO.
    strength: gl.shared_memory_descriptor
    recall: gl.shared_memory_descriptor
    query: gl.shared_memory_descriptor  # Without the scale.
    key: gl.shared_memory_descriptor


@gluon.jit
def load(block: Block, NAME: gl.constexpr, place: gl.tuple) -> None:
    """`place` is a head, a column, and whether to load. A state's slot may be -1, which is out of bounds: zeros."""
    head, column, wanted = place
    first, second = block.origins[NAME]
    box = (first, column, head, 0) if NAME >= STATE and NAME < Q else (first, second, head, column)
    mbarrier.expect(block.loaded[NAME].index(0), block.sources[NAME].block_type.nbytes, pred=wanted)
    tma_load(block.sources[NAME], box, block.loaded[NAME].index(0), block.tiles[NAME].index(0), pred=wanted)


@gluon.jit
def await_tile(block: Block, NAME: gl.constexpr, step: gl.tensor) -> None:
    mbarrier.wait(block.loaded[NAME].index(0), step & 1)


@gluon.jit
def shares(x: gl.tensor) -> gl.tensor:
    """[128, 4]: each thread's share of the row sums of a tile."""
    return gl.sum(gl.sum(x.reshape(BLOCK, x.shape[1] // 8, 4, 2), 1), 2)


@gluon.jit
def _per_row(vector: gl.tensor, like: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = gl.SliceLayout(1, like.type.layout)
    return gl.convert_layout(vector, layout, assert_trivial=True)[:, None]


@gluon.jit
def _store_sums(target: gl.tensor, x: gl.tensor, step: gl.tensor) -> None:
    gl.store(
        target + varying(gl.arange(0, BLOCK, ROWS), step), gl.convert_layout(gl.sum(x, 1), ROWS, assert_trivial=True)
    )


@gluon.jit
def _start(left: gl.tuple, right: gl.tuple, STAGGER: gl.constexpr) -> gl.tensor:
    """Start a sum of products. Staggering the two warpgroups lets one multiply while the other adds."""
    WIDTH: gl.constexpr = right[0].shape[1]
    total = gl.zeros([BLOCK, WIDTH], gl.float32, _tile_layout(WIDTH))
    if STAGGER:
        second_group_follows()
    for i in gl.static_range(len(left)):
        total = warpgroup_mma(left[i], right[i], total, use_acc=i > 0, is_async=True)
    if STAGGER:
        first_group_leads()
    return total


@gluon.jit
def _add_term(
    gradient: gl.tensor,
    along: gl.tensor,
    operands: gl.tuple,
    factor: gl.tensor,
    x: gl.shared_memory_descriptor,
    condition: gl.tensor,
    STAGGER: gl.constexpr,
) -> gl.tuple:
    """Add a sum of products, with its rows scaled, to the gradient, and its rows' products with x to `along`."""
    if condition:
        pending = _start(operands[0], operands[1], STAGGER)
        rows = x.load(TILE)
        term = warpgroup_mma_wait(0, deps=[pending])
        products = shares(term * widen(rows))
        along += products if factor is None else products * _per_row(factor, along)
        gradient += term if factor is None else term * factor[:, None]
    return gradient, along


@gluon.jit
def _form_half(
    own: gl.tensor,
    tiles: gl.tuple,
    vectors: Vectors,
    scale: gl.tensor,
    beta_parts: gl.tensor,
    step: gl.tensor,
    FIRST: gl.constexpr,
) -> gl.tensor:
    """Store 64 columns of E and F without their diagonals. dV . Y goes to `beta_parts`, and F's diagonal to `own`."""
    HALF: gl.constexpr = _tile_layout(64)
    ROWS: gl.constexpr = gl.SliceLayout(1, HALF)
    COLUMNS: gl.constexpr = gl.SliceLayout(0, HALF)
    y, column = tiles[Y].slice(FIRST, 64, 0).permute((1, 0)), gl.arange(0, 64, COLUMNS)[None, :]
    e, weights = gl.zeros([BLOCK, 64], gl.float32, HALF), gl.zeros([BLOCK, 64], gl.float32, HALF)
    if always(step, FIRST + 4):
        pending = _start((tiles[GRAD_V],), (y,), False)
        weights = gl.exp2(vectors.gate.load(ROWS)[:, None] - vectors.gate.slice(FIRST, 64).load(COLUMNS)[None, :])
        weights *= vectors.strength.slice(FIRST, 64).load(COLUMNS)[None, :]
        # Bits 1 and 2 of a column come from the lane. The rest are constants, so comparisons take no registers.
        row = varying(gl.arange(0, BLOCK, ROWS) - FIRST, step + 1)
        weights = gl.where(row[:, None] - (column & 6) > column & 57, weights, 0.0)
        e = warpgroup_mma_wait(0, deps=[pending])
    for name in gl.static_range(GRAD_V, GRAD_O + 1):
        if always(step, FIRST + 8 + name):
            x = e if name == GRAD_V else warpgroup_mma_wait(0, deps=[_start((tiles[name],), (y,), False)])
            token = varying(gl.arange(0, BLOCK, ROWS), step + 1 + name)
            same_bit = gl.arange(0, BLOCK, ROWS)[:, None] & 8 == column & 8
            diagonal = shares(gl.where(same_bit & (token[:, None] - FIRST - (column & 6) == column & 57), x, -0.0))
            factor = vectors.recall.load(ROWS) if name == GRAD_V else vectors.query.load(ROWS) * scale
            matrix = (x * weights * factor[:, None]).to(y.dtype)
            if name == GRAD_V:
                sums = gl.convert_layout(gl.sum(diagonal, 1), ROWS, assert_trivial=True)
                gl.store(beta_parts + token, sums, mask=token & 64 == FIRST)
            else:
                diagonal = gl.convert_layout(diagonal, own.type.layout, assert_trivial=True)
                own += diagonal * _per_row(factor * vectors.strength.load(ROWS), own)
            barrier()
            tiles[_E if name == GRAD_V else _F].slice(FIRST, 64, 1).store(matrix)
    return own


@gluon.jit
def _tiles(block: Block, step: gl.tensor) -> gl.tuple:
    tiles = ()
    for i in gl.static_range(len(block.tiles)):
        tiles += (block.tiles[i].index(varying(0, step)),)
    return tiles


@gluon.jit
def start_pass(
    sums: gl.tuple,
    block: Block,
    vectors: Vectors,
    scalars: gl.tuple,
    parts: gl.tuple,
    step: gl.tensor,
    following: gl.tuple,
) -> gl.tuple:
    """Add the states' terms to dq and dk, and form E and F. Both halves of a pass start loads for `following`."""
    dq, dk, own, total, scale = sums + scalars
    tiles = _tiles(block, step)
    y, grad_v, grad_o, state, grad_state, q, k = tiles
    row = varying(gl.arange(0, BLOCK, ROWS), step)
    present, nothing = _per_row(row, own) < block.count, gl.zeros_like(own)

    # The terms of the states. A token's terms as a reader arrive at it, and those as a writer leave it.
    await_tile(block, Y, step)
    await_tile(block, GRAD_STATE, step)
    factor = gl.exp2(total - vectors.gate.load(ROWS)) * vectors.strength.load(ROWS)
    dk, leaving = _add_term(dk, nothing, ((y,), (grad_state,)), factor, k, always(step, 0), True)
    await_tile(block, STATE, step)
    await_tile(block, GRAD_O, step)
    factor = gl.exp2(vectors.gate.load(ROWS)) * vectors.query.load(ROWS) * scale
    dq, arriving = _add_term(dq, nothing, ((grad_o,), (state,)), factor, q, always(step, 1), False)
    await_tile(block, GRAD_V, step)
    factor = gl.exp2(vectors.gate.load(ROWS)) * vectors.recall.load(ROWS)
    dk, arriving = _add_term(dk, arriving, ((grad_v,), (state,)), factor, k, always(step, 2), False)
    if always(step, 3):
        kept = shares(widen(state.load(TILE)) * widen(grad_state.load(TILE))) * gl.exp2(total)
        arriving = gl.where(present, arriving, 0.0) + kept
        _store_sums(parts[2], gl.where(present, leaving, 0.0) + kept, step)

    if block.count < BLOCK:
        for i in gl.static_range(STATE):
            clear_rows(tiles[i], block.count)
        fence_async_shared()
        barrier()
    for first in gl.static_range(0, BLOCK, 64):
        own = _form_half(own, tiles, vectors, scale, parts[1], step, first)
    fence_async_shared()
    barrier()
    for i in gl.static_range(STATE):
        load(block, i, following)
    return dq, dk, own, arriving


@gluon.jit
def finish_pass(sums: gl.tuple, block: Block, parts: gl.tuple, step: gl.tensor, following: gl.tuple) -> gl.tuple:
    """Add the terms within the block."""
    dq, dk, own, arriving = sums
    tiles, nothing = _tiles(block, step), gl.zeros_like(own)
    q, k = tiles[Q], tiles[K]
    transposes = tiles[_F].permute((1, 0)), tiles[_E].permute((1, 0))
    dk, written = _add_term(dk, nothing, (transposes, (q, k)), None, k, always(step, 6), True)
    dq, arriving = _add_term(dq, arriving - written, ((tiles[_F],), (k,)), None, q, always(step, 7), False)
    barrier()
    load(block, GRAD_STATE, following)
    dk, arriving = _add_term(dk, arriving, ((tiles[_E],), (k,)), None, k, always(step, 8), True)
    barrier()
    load(block, STATE, following)
    _store_sums(parts[0], arriving, step)
    return dq, dk, own
