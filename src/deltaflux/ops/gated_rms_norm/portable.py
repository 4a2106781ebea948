"""The `triton` back end. With r = 1 / sqrt(mean(x^2) + eps), n = r x and a = activation(gate), y = n weight a and

dn = dy weight a;   dx = r (dn - n mean(dn n));   dgate = dy n weight a';   dweight = sum over rows of dy n a
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import sigmoid
from deltaflux.ops.gated_rms_norm.problem import Problem, as_rows
from deltaflux.runtime import sums
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch, is_aligned


@triton.jit
def _load_all(
    sources: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    heads: tl.tensor,
    column: tl.tensor,
    V: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """A tile of each source, which is a tensor and its strides along tokens, heads and columns."""
    tiles, token = (), row // heads
    for i in tl.static_range(len(sources)):
        x, token_stride, head_stride, column_stride = sources[i]
        x += token * token_stride + (row - token * heads) * head_stride
        pointers = tl.multiple_of(x + column, (16, 16)) if ALIGNED[i] else x + column * column_stride
        tiles += (tl.load(pointers, mask=(row < rows) & (column < V), other=0.0),)
    return tiles


@triton.jit
def _normalise(x: tl.tensor, root_eps: tl.tensor, V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """n and r. Dividing a row by its largest value first keeps the squares in range."""
    x = x.to(tl.float32)
    shrink = 1.0 / tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), root_eps)
    x, floor = x * shrink, root_eps * shrink
    r = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / V) + floor * floor)
    return x * r, r * shrink


def _varying(*names: str) -> list[str]:
    return [name + axis for name in names for axis in ("", "_token", "_head", "_column")] + ["weight", "rows", "heads"]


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
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    sources = (x, x_token, x_head, x_column), (gate, gate_token, gate_head, gate_column)
    inputs, z = _load_all(sources, row, rows, heads, column, V, ALIGNED)
    scale = 1.0 if weight is None else tl.load(weight + column, mask=column < V, other=0.0).to(tl.float32)
    n, z = _normalise(inputs, root_eps, V)[0], z.to(tl.float32)
    a = z * sigmoid(z) if SILU else sigmoid(z)
    tl.store(y + row.to(tl.int64) * V + column, n * scale * a, mask=(row < rows) & (column < V))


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
    column, dscale = tl.arange(0, COLUMNS)[None, :], tl.zeros([ROWS, COLUMNS], tl.float32)
    scale = 1.0 if weight is None else tl.load(weight + column, mask=column < V, other=0.0).to(tl.float32)
    sources = (
        (x, x_token, x_head, x_column),
        (gate, gate_token, gate_head, gate_column),
        (dy, dy_token, dy_head, dy_column),
    )
    step = tl.num_programs(0) * ROWS
    loaded = _load_all(sources, tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], rows, heads, column, V, ALIGNED)
    for first in range(tl.program_id(0) * ROWS, rows, step):
        row = first + tl.arange(0, ROWS)[:, None]
        inputs, z, upstream = loaded[0], loaded[1].to(tl.float32), loaded[2].to(tl.float32)
        loaded = _load_all(sources, row + step, rows, heads, column, V, ALIGNED)
        n, r = _normalise(inputs, root_eps, V)
        s = sigmoid(z)
        a, slope = (z * s, s * (1.0 + z * (1.0 - s))) if SILU else (s, s * sigmoid(-z))
        place, inside = row.to(tl.int64) * V + column, (row < rows) & (column < V)
        dscale += tl.where(row < rows, upstream * n * a, 0.0)  # With eps = 0, absent rows are 0 / 0.
        tl.store(dgate + place, upstream * scale * n * slope, mask=inside)
        dn = upstream * scale * a
        tl.store(dx + place, r * (dn - n * (tl.sum(dn * n, 1, keep_dims=True) * (1.0 / V))), mask=inside)
    if weight is not None:
        tl.store(parts + tl.program_id(0) * V + column, tl.sum(dscale, 0, keep_dims=True), mask=column < V)


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    resident: int  # The programs of the backward kernel that a processor holds.


def _tile(x: Tensor) -> Tile:
    """Wide rows give a thread more elements, so that fewer warps share a sum. Measured on an H100."""
    columns = 1 << (x.shape[-1] - 1).bit_length()
    if columns <= 256:
        return Tile(1024 // columns, columns, 4, 6 if x.element_size() == 2 else 5)
    size = max(columns, 2048)
    return Tile(size // columns, columns, size // 512, max(6144 // size, 1))


def _count_tiles(x: Tensor) -> int:
    return -(-x.numel() // (x.shape[-1] * _tile(x).rows))


def _launch(
    kernel: Any, problem: Problem, inputs: Sequence[Tensor], outputs: Sequence[Tensor | None], programs: int
) -> Launch:
    views = [as_rows(x) for x in inputs]
    tokens, heads, width = views[0][0].shape
    tile = _tile(problem.x)
    return Launch(
        kernel,
        programs=programs,
        arguments=(
            *(item for view, x in views for item in (x, *view.stride())),
            None if problem.weight is None else problem.weight.contiguous(),
            *outputs,
            *(tokens * heads, heads, float(problem.eps) ** 0.5),
        ),
        constants=(width, problem.activation != "sigmoid", tuple(is_aligned(view) for view, _ in views), *tile[:2]),
        warps=tile.warps,
    )


def plan(problem: Problem, y: Tensor) -> list[Launch]:
    return [_launch(triton_gated_norm, problem, problem[:2], (y,), _count_tiles(y))]


def plan_backward(problem: Problem, dy: Tensor, gradients: Sequence[Tensor | None], gpu: Gpu) -> list[Launch]:
    """`gradients` are those of x, the gate and the weight."""
    (dx, dgate, dweight), width, tile = gradients, dy.shape[-1], _tile(dy)
    programs = min(_count_tiles(dy), gpu.processors * tile.resident)
    parts = None if dweight is None else dy.new_empty(programs, 1, width, dtype=torch.float32)
    launch = _launch(triton_gated_norm_backward, problem, (*problem[:2], dy), (dx, dgate, parts), programs)
    if parts is None or dweight is None:
        return [launch]
    return [launch._replace(scratch=(parts,)), sums.plan(parts, dweight)]
