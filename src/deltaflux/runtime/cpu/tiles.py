"""Products and transposes of tiles: 16 consecutive vectors, as a 16 x 16 matrix.

A product keeps a band of the result's rows in registers while it runs along the summed dimension.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.registry import cpu_target

from deltaflux.runtime.cpu.vectors import FLOATS, INT64, LANES, Value, primitive, row_address, rows, shuffle, spread

_FUSE = ("contract",)


def _bands(builder: Any) -> list[range]:
    """As many rows as leave registers for the operands. A vector takes 1 of 32 with AVX-512, 2 of 16 with AVX, 4 of
    32 with NEON, and 4 of 16 with SSE."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    if "+avx512f" in features:
        return [range(16)]
    if "+avx" in features or not triple.startswith("x86"):
        return [range(6), range(6, 11), range(11, 16)]
    return [range(row, row + 2) for row in range(0, LANES, 2)]


def _add_product(builder: Any, x: Value, y: Value, z: Value) -> Value:
    return builder.fadd(builder.fmul(x, y, flags=_FUSE), z, flags=_FUSE)


def _row(builder: Any, x: Value, row: int) -> Value:
    return builder.load(row_address(builder, x, INT64(row)), align=4)


def _product(
    builder: Any,
    to: Value,
    weight: Callable[[Value, Value], Value],
    b: Value,
    depth: Value,
    finish: Callable[[int, Value], Value] = lambda row, x: x,
    height: Value = None,
) -> None:
    """to[m] = finish(m, sum over r < depth of weight(m, r) b[r]), at least for m < height. The depth is positive."""
    for band in _bands(builder):
        with builder.if_then(builder.icmp_signed(">", height or INT64(LANES), INT64(band.start))):
            before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
            builder.branch(loop)
            builder.position_at_end(loop)
            r, *sums = (builder.phi(kind) for kind in [INT64] + [FLOATS] * len(band))
            row = builder.load(row_address(builder, b, r), align=4)
            following = [builder.add(r, INT64(1))]
            for m, x in zip(band, sums, strict=True):
                following.append(_add_product(builder, spread(builder, builder.load(weight(INT64(m), r))), row, x))
            for variable, value in zip((r, *sums), following, strict=True):
                variable.add_incoming(variable.type(None), before)
                variable.add_incoming(value, loop)
            builder.cbranch(builder.icmp_signed("<", following[0], depth), loop, after)
            builder.position_at_end(after)
            for m, x in zip(band, following[1:], strict=True):
                builder.store(finish(m, x), row_address(builder, to, INT64(m)), align=4)


@primitive(types.none, rows, rows, rows, types.int64, types.int64)
def contract(builder: Any, to: Value, a: Value, b: Value, depth: Value, height: Value) -> None:
    """The first `height` rows of the tile a^T b, where a and b have `depth` rows. Later rows are left undefined."""
    _product(builder, to, lambda m, r: row_address(builder, a, r, m), b, depth, height=height)


@primitive(types.none, rows, rows, rows, types.int64)
def add_product(builder: Any, to: Value, a: Value, b: Value, depth: Value) -> None:
    """to += a[:, :depth] b[:depth], for tiles."""

    def finish(m: int, x: Value) -> Value:
        return builder.fadd(_row(builder, to, m), x)

    _product(builder, to, lambda m, r: row_address(builder, a, m, r), b, depth, finish)


@primitive(types.none, rows, rows, types.float32, types.float32, rows, rows, types.int64)
def decay_and_add_product(
    builder: Any, to: Value, old: Value, keep: Value, change: Value, a: Value, b: Value, depth: Value
) -> None:
    """to = keep old + (change old + a[:, :depth] b[:depth]), for tiles. `to` may be `old`."""

    def finish(m: int, x: Value) -> Value:
        row = _row(builder, old, m)
        return _add_product(builder, spread(builder, keep), row, _add_product(builder, spread(builder, change), row, x))

    _product(builder, to, lambda m, r: row_address(builder, a, m, r), b, depth, finish)


@primitive(types.none, rows, rows)
def transpose(builder: Any, to: Value, tile: Value) -> None:
    """`to` may be `tile`. Each round swaps one bit of the row number with the same bit of the lane number."""
    x = [_row(builder, tile, row) for row in range(LANES)]
    for bit in (8, 4, 2, 1):
        low = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
        for row in (row for row in range(LANES) if not row & bit):
            pair = x[row], x[row + bit]
            x[row], x[row + bit] = shuffle(builder, *pair, low), shuffle(builder, *pair, [lane + bit for lane in low])
    for row in range(LANES):
        builder.store(x[row], row_address(builder, to, INT64(row)), align=4)
