"""Products and transposes of tiles: 16 consecutive vectors, as a 16 x 16 matrix.

A product keeps a band of the result's rows in registers while it runs along the summed dimension.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from deltaflux.runtime.cpu.vectors import (
    FLOAT,
    FLOATS,
    INT32,
    INT64,
    LANES,
    Value,
    machine,
    primitive,
    row_address,
    rows,
    spread,
)
from deltaflux.runtime.cpu.views import emit_prefetch

RUNS = 4
Fetch = tuple[int, int, int]
"""Runs of memory to prefetch under a product: the first one's address, their pitch, and the bytes for each step."""

_FUSE = ("contract",)
_MASK = ir.VectorType(INT32, 8)
_TRANSPOSE = (
    (1, _MASK([0, 8, 1, 9, 4, 12, 5, 13]), _MASK([2, 10, 3, 11, 6, 14, 7, 15])),
    (2, _MASK([0, 1, 8, 9, 4, 5, 12, 13]), _MASK([2, 3, 10, 11, 6, 7, 14, 15])),
    (4, _MASK([0, 1, 2, 3, 8, 9, 10, 11]), _MASK([4, 5, 6, 7, 12, 13, 14, 15])),
)
"""Three rounds of interleaving rows that differ in one bit: by elements, by pairs and by halves."""


def _bands(deep: bool = False) -> list[range]:
    """A band's sums fill half of the registers: 32 of 16 lanes with AVX-512, 16 of 8 with AVX, 32 of 4 with NEON and
    16 of 4 with SSE. On Zen 3, taller bands were 5% faster at a depth of 128, and 15% slower at 16."""
    triple, _, features = machine()
    height = 16 if "+avx512f" in features else 4 if "+avx" in features or not triple.startswith("x86") else 2
    if deep and height == 4:
        return [range(6), range(6, 11), range(11, 16)]
    return [range(row, row + height) for row in range(0, LANES, height)]


def _add_product(builder: Any, x: Value, y: Value, z: Value) -> Value:
    return builder.fadd(builder.fmul(x, y, flags=_FUSE), z, flags=_FUSE)


def _row(builder: Any, x: Value, row: int) -> Value:
    return builder.load(row_address(builder, x, INT64(row)), align=4)


def _set_rows(builder: Any, to: Value, values: Mapping[int, Value]) -> None:
    for row, x in values.items():
        builder.store(x, row_address(builder, to, INT64(row)), align=4)


def _weight(builder: Any, a: Value, row: Value, lane: Value) -> Value:
    return spread(builder, builder.load(row_address(builder, a, row, lane)))


def _product(
    builder: Any, a: Value, b: Value, depth: Value, height: Value = None, fetch: Value = None
) -> Iterator[dict[int, Value]]:
    """Emit a loop along a positive depth for each band of a b, and yield its rows. With `height`, it is `contract`."""
    bands = _bands(deep=height is not None)
    for number, band in enumerate(bands):
        with builder.if_then(builder.icmp_signed(">", height or INT64(LANES), INT64(band.start))):
            before, loop, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
            builder.branch(loop)
            builder.position_at_end(loop)
            r, *sums = (builder.phi(kind) for kind in [INT64] + [FLOATS] * len(band))
            row = builder.load(row_address(builder, b, r), align=4)
            following = [builder.add(r, INT64(1))]
            for run in range(number, RUNS if fetch else 0, len(bands)):
                address, pitch, step = cgutils.unpack_tuple(builder, fetch)
                start = builder.add(address, builder.mul(pitch, INT64(run)))
                emit_prefetch(builder, builder.add(start, builder.mul(r, step)))
            for m, x in zip(band, sums, strict=True):
                weight = _weight(builder, a, r, INT64(m)) if height else _weight(builder, a, INT64(m), r)
                following.append(_add_product(builder, weight, row, x))
            for variable, value in zip((r, *sums), following, strict=True):
                variable.add_incoming(variable.type(None), before)
                variable.add_incoming(value, loop)
            builder.cbranch(builder.icmp_signed("<", following[0], depth), loop, after)
            builder.position_at_end(after)
            yield dict(zip(band, following[1:], strict=True))


@primitive(types.none, rows, rows, rows, types.int64, types.int64, types.UniTuple(types.int64, 3))
def contract(builder: Any, to: Value, a: Value, b: Value, depth: Value, height: Value, fetch: Value) -> None:
    """The first `height` rows of the tile a^T b, where a and b have `depth` rows. Later rows are left undefined."""
    for band in _product(builder, a, b, depth, height, fetch):
        _set_rows(builder, to, band)


@primitive(types.none, rows, rows, rows, types.int64)
def add_product(builder: Any, to: Value, a: Value, b: Value, depth: Value) -> None:
    """to += a[:, :depth] b[:depth], for tiles."""
    for band in _product(builder, a, b, depth):
        for m, x in band.items():
            _set_rows(builder, to, {m: builder.fadd(_row(builder, to, m), x)})


@primitive(types.none, rows, rows, types.float32, types.float32, rows, rows, types.int64)
def decay_and_add_product(
    builder: Any, to: Value, old: Value, keep: Value, change: Value, a: Value, b: Value, depth: Value
) -> None:
    """to = (keep + change) old + a[:, :depth] b[:depth], for tiles. Keep is 1 or change is 0. `to` may be `old`."""
    near = builder.fcmp_ordered("==", keep, keep.type(1))
    factor = spread(builder, builder.select(near, change, keep))
    for band in _product(builder, a, b, depth):
        with builder.if_else(near) as cases:
            for adds_old, case in zip((True, False), cases, strict=True):
                with case:
                    for m, x in band.items():
                        row = _row(builder, old, m)
                        result = _add_product(builder, factor, row, x)
                        _set_rows(builder, to, {m: builder.fadd(row, result) if adds_old else result})


def _triangular(builder: Any, to: Value, base: Value, a: Value, b: Value, upper: bool) -> None:
    """to = base + L b, with L the lower part of a, or with `upper` the transpose of that part.

    With no b, solve to = base - L to, without the diagonal. The zeros of L are never multiplied, so NaN keeps its side.
    """
    place = list(range(LANES))[:: -1 if upper else 1]  # In reverse order, the transpose is lower too.
    for band in _bands() if b is None else reversed(_bands()):  # The second order lets `to` be b.
        sums = {m: _row(builder, base, place[m]) for m in band}
        for r in range(band.stop):
            row = _row(builder, b, place[r]) if b else builder.fneg(sums.get(r) or _row(builder, to, place[r]))
            for m in range(max(r + (b is None), band.start), band.stop):
                i, j = sorted((place[m], place[r]), reverse=True)
                sums[m] = _add_product(builder, _weight(builder, a, INT64(i), INT64(j)), row, sums[m])
        _set_rows(builder, to, {place[m]: x for m, x in sums.items()})


@primitive(types.none, rows, rows)
def solve_lower(builder: Any, x: Value, a: Value) -> None:
    """x <- (I + a below its diagonal)^-1 x, for tiles."""
    _triangular(builder, x, x, a, None, upper=False)


@primitive(types.none, rows, rows)
def solve_upper(builder: Any, x: Value, a: Value) -> None:
    """x <- (I + a below its diagonal)^-T x, for tiles."""
    _triangular(builder, x, x, a, None, upper=True)


@primitive(types.none, rows, rows, rows, rows)
def add_lower_product(builder: Any, to: Value, base: Value, a: Value, b: Value) -> None:
    """to = base + (a on and below its diagonal) b, for tiles. `to` may be `base` or b."""
    _triangular(builder, to, base, a, b, upper=False)


@primitive(types.none, rows, rows, rows, rows)
def add_upper_product(builder: Any, to: Value, base: Value, a: Value, b: Value) -> None:
    """to = base + (a on and below its diagonal)^T b, for tiles. `to` may be `base` or b."""
    _triangular(builder, to, base, a, b, upper=True)


@primitive(types.none, rows, rows)
def transpose(builder: Any, to: Value, tile: Value) -> None:
    """`to` may be `tile`. It goes by quarters, which fit the registers."""
    half = ir.VectorType(FLOAT, 8)

    def places(x: Value, row: int, lane: int) -> list[Value]:
        addresses = (row_address(builder, x, INT64(row + r), INT64(lane)) for r in range(8))
        return [builder.bitcast(address, half.as_pointer()) for address in addresses]

    for corners in ([(0, 0)], [(0, 8), (8, 0)], [(8, 8)]):
        quarters = [[builder.load(place, align=4) for place in places(tile, *corner)] for corner in corners]
        for (row, lane), x in zip(corners, quarters, strict=True):
            for bit, *masks in _TRANSPOSE:
                x = [builder.shuffle_vector(x[r & ~bit], x[r | bit], masks[bool(r & bit)]) for r in range(8)]
            for place, r in zip(places(to, lane, row), (0, 2, 1, 3, 4, 6, 5, 7), strict=True):
                builder.store(x[r], place, align=4)
