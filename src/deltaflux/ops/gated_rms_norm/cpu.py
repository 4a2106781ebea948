"""The `cpu` back end. `portable` has the equations. A task takes a run of rows."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.gated_rms_norm.problem import Problem, as_heads
from deltaflux.runtime.cpu.kernel import Kernel, Launch, threads_for, use_huge_pages
from deltaflux.runtime.cpu.vectors import Rows, jit, sigmoid, splat, total, vectors
from deltaflux.runtime.cpu.views import View, locate, read_matrix, view, write_matrix

_MOST_TASKS = 256  # They do not depend on the number of threads, so neither does the order of the sums in dweight.
_LEAST_ELEMENTS = 4096
_STEP = 1024  # Elements at a time, in short loops over the first-level cache.


class Call(NamedTuple):
    """Batches are tokens and rows are heads. In the backward kernel, `y` is the gradient of the result."""

    weight: View
    x: View
    gate: View
    y: View
    dx: View
    dgate: View
    parts: View  # Each task's share of dweight.
    rows: int
    heads: int
    width: int
    task_rows: int
    step: int  # Rows taken at a time.
    silu: int
    eps: float


@jit
def _read_rows(call: Call, x: View, first: int, count: int, to: Rows) -> None:
    columns, row = vectors(call.width), 0
    while row < count:
        token, head = divmod(first + row, call.heads)
        run = min(count - row, call.heads - head)
        read_matrix(x, locate(x, token, 0, head, 0), run, call.width, to + row * columns, columns, 1)
        row += run


@jit
def _write_rows(call: Call, x: View, first: int, count: int, source: Rows) -> None:
    """To a contiguous tensor."""
    write_matrix(x, locate(x, 0, 0, first, 0), count, call.width, source, vectors(call.width), 1)


@jit
def _load_weight(call: Call, columns: int, to: Rows) -> None:
    for c in range(columns):
        to[c] = splat(1)
    if call.weight.address:
        read_matrix(call.weight, call.weight.address, 1, call.width, to, 0, 1)


@jit
def _mean_product(x: Rows, y: Rows, width: int) -> float:
    products = splat(0)
    for c in range(vectors(width)):
        products += x[c] * y[c]
    mean: float = total(products) / width
    return mean


@jit
def _normalise(x: Rows, width: int, eps: float) -> float:
    """Turn a row of x into n, and return its r."""
    mean = _mean_product(x, x, width) + eps
    if 1e-24 < mean < 1e36:
        r = 1 / math.sqrt(mean)
        for c in range(vectors(width)):
            x[c] *= r
        return r
    wide = 0.0  # The squares may have left the range of float32.
    for i in range(width):
        wide += (1.0 * x[0, i]) ** 2
    r = 1 / math.sqrt(wide / width + eps)
    for i in range(width):
        x[0, i] *= r
    return r


@jit
def _forward(call: Call, index: int, weight: Rows) -> None:
    columns, step, end = vectors(call.width), call.step, min((index + 1) * call.task_rows, call.rows)
    n, z = weight + columns, weight + (1 + step) * columns
    _load_weight(call, columns, weight)
    for first in range(index * call.task_rows, end, step):
        count = min(end - first, step)
        _read_rows(call, call.x, first, count, n)
        _read_rows(call, call.gate, first, count, z)
        for i in range(count * columns):
            z[i] = z[i] * sigmoid(z[i]) if call.silu else sigmoid(z[i])
        for row in range(0, count * columns, columns):
            _normalise(n + row, call.width, call.eps)
            for c in range(columns):
                n[row + c] *= weight[c] * z[row + c]
        _write_rows(call, call.y, first, count, n)


@jit
def _backward(call: Call, index: int, weight: Rows) -> None:
    """`z` becomes dy a' and then dgate, while `d` becomes dy a, dn and then dx."""
    columns, step, end = vectors(call.width), call.step, min((index + 1) * call.task_rows, call.rows)
    dweight, n = weight + columns, weight + 2 * columns
    z, d = n + step * columns, n + 2 * step * columns
    _load_weight(call, columns, weight)
    for c in range(columns):
        dweight[c] = splat(0)
    for first in range(index * call.task_rows, end, step):
        count = min(end - first, step)
        _read_rows(call, call.x, first, count, n)
        _read_rows(call, call.gate, first, count, z)
        _read_rows(call, call.y, first, count, d)
        for i in range(count * columns):
            s = sigmoid(z[i])
            a, slope = (z[i] * s, s * (1 + z[i] * (1 - s))) if call.silu else (s, s * sigmoid(0 - z[i]))
            z[i], d[i] = d[i] * slope, d[i] * a
        for row in range(0, count * columns, columns):
            r = _normalise(n + row, call.width, call.eps)
            for c in range(columns):
                dweight[c] += d[row + c] * n[row + c]
                z[row + c] *= weight[c] * n[row + c]
                d[row + c] *= weight[c]
            mean = _mean_product(d + row, n + row, call.width)
            for c in range(row, row + columns):
                d[c] = r * (d[c] - n[c] * mean)
        _write_rows(call, call.dx, first, count, d)
        _write_rows(call, call.dgate, first, count, z)
    _write_rows(call, call.parts, index, 1, dweight)


_FORWARD, _BACKWARD = Kernel(_forward, Call), Kernel(_backward, Call)


def _task_rows(x: Tensor) -> tuple[int, int]:
    """The number of tasks, and the rows of each."""
    rows = x.numel() // x.shape[-1]
    each = max(-(-rows // _MOST_TASKS), _LEAST_ELEMENTS // x.shape[-1])
    return -(-rows // each), each


def _launch(kernel: Kernel, problem: Problem, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Launch:
    """`inputs` and `outputs` are the tensors that follow the weight in a `Call`."""
    shaped, tensors = zip(*map(as_heads, (*inputs, *outputs)), strict=True)
    views = [view(x, 0, None, 1, 2) for x in shaped] + [View()] * (6 - len(shaped))
    (tokens, heads, width), (tasks, each), written = shaped[0].shape, _task_rows(problem.x), len(outputs)
    step = -(-_STEP // width)
    sizes = (tokens * heads, heads, width, each, step, problem.activation != "sigmoid", float(problem.eps))
    run = kernel.bind(Call._make((view(problem.weight, None, None, None, 0), *views, *sizes)))

    def start(given: Sequence[Any]) -> None:
        for x in given[-written:]:
            use_huge_pages(x)
        run(given, tasks, threads_for(16 * tokens * heads * width), (2 + 3 * step) * vectors(width))

    return Launch(start, (problem.weight, *tensors))


def plan(problem: Problem, y: Tensor) -> list[Launch]:
    return [_launch(_FORWARD, problem, problem[:2], (y,))]


def plan_backward(problem: Problem, dy: Tensor, gradients: Sequence[Any], gpu: object) -> list[Launch]:
    dx, dgate, dweight = gradients
    if dweight is None:
        return [_launch(_BACKWARD, problem, (*problem[:2], dy), (dx, dgate))]
    parts = dy.new_empty(_task_rows(dy)[0], 1, dy.shape[-1], dtype=torch.float32)
    launch = _launch(_BACKWARD, problem, (*problem[:2], dy), (dx, dgate, parts))
    return [
        launch._replace(scratch=(parts,)),
        Launch(lambda given: given[1].copy_(given[0].sum((0, 1))), (parts, dweight)),
    ]
