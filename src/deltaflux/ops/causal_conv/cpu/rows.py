"""What both directions of the convolution share.

A task takes a span of channels through every sequence, a few tokens at a time, so it needs no other task's sums. It
widens them into rows of float32 vectors that lie `pitch` apart. In every view, columns are channels.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from torch import Tensor

from deltaflux.ops.causal_conv.problem import Problem, Update, as_rows
from deltaflux.runtime.cpu.panels import read_tiles
from deltaflux.runtime.cpu.vectors import (
    FLOAT,
    INT32,
    INT64,
    LANES,
    Rows,
    Value,
    jit,
    out_of_line,
    primitive,
    rows,
    vectors,
)
from deltaflux.runtime.cpu.views import View, locate, read_matrix, read_strided, view, write_matrix, write_strided

TOKENS = LANES
"""Taken at a time."""
_WIDEST = 16  # Vectors of a task. Its rows then fit the first-level cache.
_NARROWEST = 2  # A line of the cache, in 16 bits.
_INTERLEAVED = 4
SCRATCH = _WIDEST * _INTERLEAVED
"""The vectors that `load` and `store` need."""


class Call(NamedTuple):
    """In the backward kernel, `y` and `final` are the gradients of the results."""

    x: View  # Rows are tokens.
    weight: View
    bias: View
    state: View
    y: View
    final: View
    dx: View
    dweight: View
    dbias: View
    dstate: View
    channels: int
    width: int
    history: int
    silu: int
    # These are set for each run.
    table: int
    sequences: int
    span: int  # The vectors of a task.
    visits: int  # With drafts, the address of `Visits.table`, and `final` is the pool of their steps.


def _views(problem: Problem | Update, *tensors: Tensor | None) -> tuple[View, ...]:
    x, weight, bias, state = tensors
    return (
        view(None if x is None else as_rows(problem, x), 0, None, 1, 2),
        view(weight, None, None, 1, 0),
        view(bias, None, None, None, 0),
        view(state, 0, None, 2, 1),
    )


def describe(problem: Problem | Update, y: Tensor, final: Tensor | None, gradients: Any = (None,) * 4) -> Call:
    (channels, width), state = problem.weight.shape, problem.state
    views = (
        *_views(problem, problem.x, problem.weight, problem.bias, state),
        *_views(problem, y, None, None, final)[::3],
        *_views(problem, *gradients),
    )
    history = width if state is None else state.shape[2]
    return Call._make((*views, channels, width, history, problem.activation is not None, 0, 0, 0, 0))


def split(channels: int, threads: int) -> tuple[int, int]:
    """The number of tasks and their span: as wide as leaves each thread the same number."""
    pieces = -(-channels // (LANES * _NARROWEST))
    rounds = -(-pieces * _NARROWEST // (_WIDEST * threads))
    span = -(-pieces // (rounds * threads))
    return -(-pieces // span), span * _NARROWEST


def _permute(builder: Any, tile: Value, height: Value, inverse: bool) -> None:
    after = builder.append_basic_block()
    switch = builder.switch(height, after)
    for count in range(1, _INTERLEAVED + 1):
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(INT64(count), builder.block)
        size, step = count * LANES, LANES if inverse else count
        order = ir.VectorType(INT32, size)([i for first in range(step) for i in range(first, size, step)])
        pointer = builder.bitcast(tile, ir.VectorType(FLOAT, size).as_pointer())
        x = builder.load(pointer, align=4)
        builder.store(builder.shuffle_vector(x, x, order), pointer, align=4)
        builder.branch(after)
    builder.position_at_end(after)


@primitive(types.none, rows, types.int64)
def _separate(builder: Any, x: Value, height: Value) -> None:
    """Transpose [16, height] in place."""
    _permute(builder, x, height, inverse=False)


@primitive(types.none, rows, types.int64)
def _interleave(builder: Any, x: Value, height: Value) -> None:
    """The reverse of `_separate`."""
    _permute(builder, x, height, inverse=True)


@jit
def _is_interleaved(x: View, height: int) -> bool:
    """Whether a few rows alternate in memory, as those of a dense weight or state do."""
    return height <= _INTERLEAVED and x.row > 0 and x.column == height * x.row


@jit
def load(x: View, address: int, height: int, width: int, to: Rows, pitch: int, scratch: Rows) -> None:
    """`read_matrix` that is also quick where a channel's values are neighbours."""
    out_of_line()
    interleaved = _is_interleaved(x, height)
    if interleaved:
        read_strided((address, x.dtype, 0, x.row, 1, height * width, 0, 1), scratch)
    elif not (height == LANES and 0 < x.row < x.column):
        read_matrix(x, address, height, width, to, pitch, 1)
        return
    for c in range(vectors(width)):
        tile = scratch + (c * height if interleaved else 0)
        if interleaved:
            _separate(tile, height)
        else:
            read_tiles(x, address + c * LANES * x.column, height, min(width - c * LANES, LANES), tile, 0, False)
        for r in range(height):
            to[r * pitch + c] = tile[r]


@jit
def store(x: View, address: int, height: int, width: int, source: Rows, pitch: int, scratch: Rows) -> None:
    """The reverse of `load`."""
    out_of_line()
    if not _is_interleaved(x, height):
        write_matrix(x, address, height, width, source, pitch, 1)
        return
    for c in range(vectors(width)):
        for r in range(height):
            scratch[c * height + r] = source[r * pitch + c]
        _interleave(scratch + c * height, height)
    write_strided((address, x.dtype, 0, x.row, 1, height * width, 0, 1), scratch)


@jit
def load_filter(call: Call, first: int, width: int, taps: Rows, pitch: int, scratch: Rows) -> None:
    """W rows of weights, and then the bias."""
    load(call.weight, locate(call.weight, 0, 0, 0, first), call.width, width, taps, pitch, scratch)
    load(call.bias, locate(call.bias, 0, 0, 0, first), 1, width, taps + call.width * pitch, pitch, scratch)


@jit
def convolve(to: Rows, base: Rows, x: Rows, step: int, taps: Rows, pitch: int, width: int, columns: int) -> None:
    """The row base + sum_j taps[j] x[j], where the rows of x lie `step` apart."""
    if width == 4:
        for c in range(columns):
            total = base[c] + x[c] * taps[c] + x[step + c] * taps[pitch + c]
            to[c] = total + x[2 * step + c] * taps[2 * pitch + c] + x[3 * step + c] * taps[3 * pitch + c]
        return
    for j in range(width):
        for c in range(columns):
            to[c] = (to if j else base)[c] + x[j * step + c] * taps[j * pitch + c]


@jit
def copy_row(to: Rows, source: Rows, count: int) -> None:
    for c in range(count):
        to[c] = source[c]
