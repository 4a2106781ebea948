"""The `triton` back end. With r = 1 / sqrt(mean(x^2) + eps), n = r x and a = activation(gate), y = n weight a and

dn = dy weight a;   dx = r (dn - n mean(dn n));   dgate = dy n weight a';   dweight = sum over rows of dy n a

A tile's rows are held as a tuple of blocks of columns, so a V such as 96 or 192 needs no padding to a power of two.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import sigmoid
from deltaflux.ops.gated_rms_norm.problem import Problem, as_heads
from deltaflux.runtime import sums
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch, dense_and_aligned, is_aligned


@triton.jit
def _load_all(
    sources: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    V: tl.constexpr,
    ALIGNED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """A tile of each source, which is a tensor and its strides along tokens, heads and columns."""
    tiles, token = (), row // heads
    for i in tl.static_range(len(sources)):
        x, token_stride, head_stride, column_stride = sources[i]
        x += token * token_stride + (row - token * heads) * head_stride
        blocks = ()
        for first in tl.static_range(0, V, COLUMNS):
            column = tl.arange(0, COLUMNS)[None, :] + first
            pointers = tl.multiple_of(x + column, (16, 16)) if ALIGNED[i] else x + column * column_stride
            blocks += (tl.load(pointers, mask=(row < rows) & (column < V), other=0.0),)
        tiles += (blocks,)
    return tiles


@triton.jit
def _load_weight(weight: tl.tensor, V: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    blocks = ()
    for first in tl.static_range(0, V, COLUMNS):
        column = tl.arange(0, COLUMNS)[None, :] + first
        blocks += (1.0 if weight is None else tl.load(weight + column, mask=column < V, other=0.0).to(tl.float32),)
    return blocks


@triton.jit
def _mean_product(x: tl.tuple, y: tl.tuple, V: tl.constexpr) -> tl.tensor:
    total = x[0] * y[0]
    for i in tl.static_range(1, len(x)):
        total += x[i] * y[i]
    return tl.sum(total, 1, keep_dims=True) * (1.0 / V)


@triton.jit
def _scaled(x: tl.tuple, factor: tl.tensor) -> tl.tuple:
    blocks = ()
    for i in tl.static_range(len(x)):
        blocks += (x[i].to(tl.float32) * factor,)
    return blocks


@triton.jit
def _normalise(x: tl.tuple, root_eps: tl.tensor, V: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """n and r. Dividing a row by its largest value first keeps the squares in range."""
    largest = tl.abs(x[0].to(tl.float32))
    for i in tl.static_range(1, len(x)):
        largest = tl.maximum(largest, tl.abs(x[i].to(tl.float32)))
    shrink = 1.0 / tl.maximum(tl.max(largest, 1, keep_dims=True), root_eps)
    x, floor = _scaled(x, shrink), root_eps * shrink
    r = tl.rsqrt(_mean_product(x, x, V) + floor * floor)
    return _scaled(x, r), r * shrink


@triton.jit
def _store(
    target: tl.tensor, row: tl.tensor, rows: tl.tensor, block: tl.constexpr, x: tl.tensor, V: tl.constexpr
) -> None:
    column = tl.arange(0, x.shape[1])[None, :] + block * x.shape[1]
    tl.store(target + row.to(tl.int64) * V + column, x, mask=(row < rows) & (column < V))


def _varying(*names: str) -> list[str]:
    return [name + axis for name in names for axis in ("", "_token", "_head", "_column")] + ["rows", "heads"]


@triton.jit(do_not_specialize=_varying("x", "gate"))
def triton_gated_norm(
    x: tl.tensor,
    x_token: tl.int64,
    x_head: tl.int64,
    x_column: tl.int64,
    gate: tl.tensor,
    gate_token: tl.int64,
    gate_head: tl.int64,
    gate_column: tl.int64,
    weight: tl.tensor,
    y: tl.tensor,
    rows: tl.int32,
    heads: tl.int32,
    root_eps: tl.float32,
    V: tl.constexpr,
    SILU: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    sources = (x, x_token, x_head, x_column), (gate, gate_token, gate_head, gate_column)
    inputs, gates = _load_all(sources, row, rows, heads, V, ALIGNED, COLUMNS)
    scale, n = _load_weight(weight, V, COLUMNS), _normalise(inputs, root_eps, V)[0]
    for i in tl.static_range(len(n)):
        z = gates[i].to(tl.float32)
        _store(y, row, rows, i, n[i] * scale[i] * (z * sigmoid(z) if SILU else sigmoid(z)), V)


@triton.jit(do_not_specialize=_varying("x", "gate", "dy"))
def triton_gated_norm_backward(
    x: tl.tensor,
    x_token: tl.int64,
    x_head: tl.int64,
    x_column: tl.int64,
    gate: tl.tensor,
    gate_token: tl.int64,
    gate_head: tl.int64,
    gate_column: tl.int64,
    dy: tl.tensor,
    dy_token: tl.int64,
    dy_head: tl.int64,
    dy_column: tl.int64,
    weight: tl.tensor,
    dx: tl.tensor,
    dgate: tl.tensor,
    parts: tl.tensor,
    rows: tl.int32,
    heads: tl.int32,
    root_eps: tl.float32,
    V: tl.constexpr,
    SILU: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The programs take tiles in turn, loading one ahead. Each writes its share of dweight to a row of `parts`."""
    scale, dscale = _load_weight(weight, V, COLUMNS), ()
    for _ in tl.static_range(0, V, COLUMNS):
        dscale += (tl.zeros([ROWS, COLUMNS], tl.float32),)
    sources = (
        (x, x_token, x_head, x_column),
        (gate, gate_token, gate_head, gate_column),
        (dy, dy_token, dy_head, dy_column),
    )
    start, step, index = tl.program_id(0) * ROWS, tl.num_programs(0) * ROWS, tl.arange(0, ROWS)[:, None]
    loaded = _load_all(sources, start + index, rows, heads, V, ALIGNED, COLUMNS)
    for first in range(start, rows, step):
        row, inputs, gates, upstreams = first + index, loaded[0], loaded[1], loaded[2]
        loaded = _load_all(sources, row + step, rows, heads, V, ALIGNED, COLUMNS)
        n, r = _normalise(inputs, root_eps, V)
        dn, totals = (), ()
        for i in tl.static_range(len(n)):
            z, upstream = gates[i].to(tl.float32), upstreams[i].to(tl.float32)
            s = sigmoid(z)
            a, slope = (z * s, s * (1.0 + z * (1.0 - s))) if SILU else (s, s * sigmoid(-z))
            totals += (dscale[i] + tl.where(row < rows, upstream * n[i] * a, 0.0),)  # With eps = 0, others are 0 / 0.
            _store(dgate, row, rows, i, upstream * scale[i] * n[i] * slope, V)
            dn += (upstream * scale[i] * a,)
        dscale, mean = totals, _mean_product(dn, n, V)
        for i in tl.static_range(len(n)):
            _store(dx, row, rows, i, r * (dn[i] - n[i] * mean), V)
    if weight is not None:
        for i in tl.static_range(len(dscale)):
            _store(parts, tl.program_id(0), tl.num_programs(0), i, tl.sum(dscale[i], 0, keep_dims=True), V)


class Tile(NamedTuple):
    rows: int
    columns: int  # Of a block.
    warps: int
    resident: int  # The programs of the backward kernel that a processor holds.


def _tile(x: Tensor, backward: bool) -> Tile:
    """Wide rows give a thread more elements, so that fewer warps share a sum. Measured on an H100."""
    columns = 1 << (x.shape[-1] - 1).bit_length()
    if 128 <= columns <= 512 and x.shape[-1] <= columns // 4 * 3:
        return Tile(2048 // columns, columns // 4, 4 if backward else 2, 4 if x.element_size() == 2 else 3)
    if columns <= 256:
        return Tile(1024 // columns, columns, 4, 6 if x.element_size() == 2 else 5)
    if columns == 512:
        return Tile(4, 256, 4, 3)
    size = max(columns, 2048)
    return Tile(size // columns, columns, size // 512, max(6144 // size, 1))


def _count_tiles(x: Tensor, tile: Tile) -> int:
    return -(-x.numel() // (x.shape[-1] * tile.rows))


def _launch(
    kernel: Any, problem: Problem, inputs: Sequence[Tensor], outputs: Sequence[Tensor | None], tile: Tile, programs: int
) -> Launch:
    views = [as_heads(x) for x in inputs]
    tokens, heads, width = views[0][0].shape
    return Launch(
        kernel,
        programs=programs,
        arguments=(
            *(item for view, x in views for item in (x, *view.stride())),
            dense_and_aligned(problem.weight),
            *outputs,
            *(tokens * heads, heads, float(problem.eps) ** 0.5),
        ),
        constants=(width, problem.activation != "sigmoid", tuple(is_aligned(view) for view, _ in views), *tile[:2]),
        warps=tile.warps,
    )


def plan(problem: Problem, y: Tensor) -> list[Launch]:
    tile = _tile(y, backward=False)
    return [_launch(triton_gated_norm, problem, problem[:2], (y,), tile, _count_tiles(y, tile))]


def plan_backward(problem: Problem, dy: Tensor, gradients: Sequence[Tensor | None], gpu: Gpu) -> list[Launch]:
    """`gradients` are those of x, the gate and the weight."""
    (dx, dgate, dweight), width, tile = gradients, dy.shape[-1], _tile(dy, backward=True)
    programs = min(_count_tiles(dy, tile), gpu.processors * tile.resident)
    parts = None if dweight is None else dy.new_empty(programs, 1, width, dtype=torch.float32)
    launch = _launch(triton_gated_norm_backward, problem, (*problem[:2], dy), (dx, dgate, parts), tile, programs)
    if parts is None or dweight is None:
        return [launch]
    return [launch._replace(scratch=(parts,)), sums.plan(parts, dweight)]
