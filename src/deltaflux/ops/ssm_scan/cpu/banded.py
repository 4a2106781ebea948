"""The scan for an A with few diagonals, such as a tridiagonal one: a token then costs a few operations per state."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from deltaflux.runtime.cpu.kernel import Kernel, threads_for
from deltaflux.runtime.cpu.vectors import (
    INT64,
    LANES,
    Rows,
    Value,
    jit,
    primitive,
    row_address,
    rows,
    rows_at,
    splat,
    vectors,
)
from deltaflux.runtime.cpu.views import FLOAT32, View, integer_at, locate, read, view, write


class _Call(NamedTuple):
    z: View
    A: View
    offsets: View  # Of each diagonal's columns from its rows.
    diagonals: int
    tokens: int
    size: int
    reverse: int
    delta_t: float


@primitive(rows, rows, types.int64)
def _shifted(builder: Any, x: Value, lanes: Value) -> Value:
    """The vectors that start some lanes further on."""
    return builder.bitcast(row_address(builder, x, INT64(0), lanes), x.type)


@jit
def _gather(call: _Call, weights: Rows) -> None:
    """Fill [vectors, diagonals, 2] with delta_t A rounded to float32, and with what the rounding lost."""
    for diagonal in range(call.diagonals):
        offset = integer_at(call.offsets.address, diagonal)
        for row in range(max(0, -offset), min(call.size, call.size - offset)):
            exact = call.delta_t * rows_at(locate(call.A, 0, 0, row, row + offset))[0, 0]
            place = 2 * (row // LANES * call.diagonals + diagonal)
            weights[place, row % LANES] = exact
            weights[place + 1, row % LANES] = exact - weights[place, row % LANES]


@jit
def _scan_sequence(call: _Call, sequence: int, workspace: Rows) -> None:
    """h += delta_t A h + z_t as a compensated sum, so that small steps are not rounded away.

    The workspace has two copies of h between margins of zeros, the sum's lost part, and the weights.
    """
    size, diagonals, offsets, count = call.size, call.diagonals, call.offsets.address, vectors(call.size)
    for i in range((6 + 2 * diagonals) * count):
        workspace[i] = splat(0)
    old, new, lost = workspace + count, workspace + 3 * count, workspace + 5 * count
    _gather(call, lost + count)
    row, jump = locate(call.z, sequence, 0, call.reverse * (call.tokens - 1), 0), call.z.row * (1 - 2 * call.reverse)
    for _ in range(call.tokens):
        weights = lost + count
        for i in range(count):
            place, left = row + 4 * LANES * i, size - LANES * i
            change = read(place, FLOAT32, 4, left)
            for diagonal in range(diagonals):
                state = _shifted(old, integer_at(offsets, diagonal))[i]
                change = weights[0] * state + (weights[1] * state + change)
                weights = weights + 2
            state, change = old[i], change + lost[i]
            total = state + change
            new[i], lost[i] = total, change - (total - state)
            write(place, FLOAT32, 4, left, total)
        old, new, row = new, old, row + jump


_KERNEL = Kernel(_scan_sequence, _Call)


def few_diagonals(A: Tensor) -> Tensor | None:
    """The offsets of the diagonals that are not zero, or None if matrix products would be faster."""
    size, places = A.shape[0], np.flatnonzero(A.numpy(force=True) != 0)
    most = max(size // 8, 16)
    if len(places) > most * size:
        return None
    offsets = np.flatnonzero(np.bincount(places % size - places // size + size)) - size
    return torch.from_numpy(offsets) if len(offsets) <= most else None


def scan_(z: Tensor, A: Tensor, offsets: Tensor, delta_t: float, reverse: bool) -> None:
    """z[:, t] += (I + delta_t A) z[:, t - 1] in a dense z. In reverse, t runs down and takes from t + 1."""
    (batch, tokens, size), diagonals = z.shape, offsets.numel()
    call = _Call(view(z, 0, None, 1, 2), view(A, None, None, 0, 1), View(), diagonals, tokens, size, reverse, delta_t)
    threads = threads_for(z.numel() * (2 + diagonals))
    _KERNEL.bind(call)((z, A, offsets), batch, threads, (6 + 2 * diagonals) * vectors(size))
