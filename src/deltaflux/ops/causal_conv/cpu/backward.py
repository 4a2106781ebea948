"""The backward pass, from the last token to the first. `portable.backward` has its equations."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deltaflux.ops.causal_conv.cpu.rows import (
    SCRATCH,
    TOKENS,
    Call,
    convolve,
    copy_row,
    describe,
    load,
    load_filter,
    split,
    store,
)
from deltaflux.ops.causal_conv.problem import Problem
from deltaflux.runtime.cpu.kernel import Kernel, Launch, threads_for, use_huge_pages
from deltaflux.runtime.cpu.panels import clear, prefetch_tiles
from deltaflux.runtime.cpu.sequences import list_sequences, sequence
from deltaflux.runtime.cpu.vectors import LANES, Rows, jit, sigmoid, splat, vectors
from deltaflux.runtime.cpu.views import locate


@jit
def _through_silu(call: Call, window: Rows, dz: Rows, columns: int, taps: Rows, z: Rows) -> None:
    """Turn a row of dy into dz."""
    pitch, width = call.span + 1, call.width
    convolve(z, taps + width * pitch, window, pitch, taps, pitch, width, columns)
    for c in range(columns):
        gate = sigmoid(z[c])
        dz[c] *= gate * (1 + z[c] * (1 - gate))


@jit
def _add_filter_gradients(call: Call, window: Rows, dz: Rows, count: int, columns: int, dtaps: Rows) -> None:
    pitch, width = call.span + 1, call.width
    for c in range(columns):
        for j in range(0, width, 2):  # Two taps at a time, so that the sums overlap.
            even, odd, plain = splat(0), splat(0), splat(0)
            for t in range(count):
                even += dz[t * pitch + c] * window[(t + j) * pitch + c]
                odd += dz[t * pitch + c] * window[(t + min(j + 1, width - 1)) * pitch + c]
                plain += dz[t * pitch + c]
            dtaps[j * pitch + c] += even
            if j + 1 < width:
                dtaps[(j + 1) * pitch + c] += odd
            if j == 0:
                dtaps[width * pitch + c] += plain


@jit
def _input_gradients(
    call: Call, dz: Rows, count: int, columns: int, taps: Rows, dfinal: Rows, row: int, dx: Rows
) -> None:
    """`row` is where the final state holds the first of these inputs. A row of zeros stands for all before it."""
    pitch, width = call.span + 1, call.width
    for t in range(count):
        kept = dfinal + max(row + t, -1) * pitch
        convolve(dx + t * pitch, kept, dz + (t + width - 1) * pitch, -pitch, taps, pitch, width, columns)


@jit
def _differentiate(call: Call, index: int, scratch: Rows) -> None:
    """`inputs` holds L inputs and then those of the tokens. The dz of the tokens end at `later`, where W - 1 follow."""
    first, pitch, history, lag = index * call.span * LANES, call.span + 1, call.history, call.width - 1
    width = min(call.channels - first, call.span * LANES)
    columns, taps = vectors(width), scratch + SCRATCH
    dtaps = taps + (call.width + 1) * pitch
    z, dfinal = dtaps + (call.width + 1) * pitch, dtaps + (call.width + 3) * pitch
    inputs = dfinal + history * pitch
    own, later = inputs + history * pitch, inputs + 2 * (history + TOKENS) * pitch
    load_filter(call, first, width, taps, pitch, scratch)
    clear(dtaps, (call.width + 3) * pitch)
    for n in range(call.sequences):
        batch, start, end, slot = sequence(call.table, n)
        load(call.final, locate(call.final, slot, 0, 0, first), history, width, dfinal, pitch, scratch)
        clear(later, lag * pitch)
        for block in range((end - start + TOKENS - 1) // TOKENS - 1, -1, -1):
            token = start + block * TOKENS
            count = min(end - token, TOKENS)
            window, dz = own + -lag * pitch, later + -count * pitch
            if block == 0:
                load(call.state, locate(call.state, slot, 0, 0, first), history, width, inputs, pitch, scratch)
            else:
                load(call.x, locate(call.x, batch, 0, token - lag, first), lag, width, window, pitch, scratch)
            load(call.x, locate(call.x, batch, 0, token, first), count, width, own, pitch, scratch)
            load(call.y, locate(call.y, batch, 0, token, first), count, width, dz, pitch, scratch)
            for t in range(count):
                prefetch_tiles(call.x, locate(call.x, batch, 0, token - TOKENS, first), TOKENS, width, t, TOKENS)
                prefetch_tiles(call.y, locate(call.y, batch, 0, token - TOKENS, first), TOKENS, width, t, TOKENS)
                if call.silu:
                    _through_silu(call, window + t * pitch, dz + t * pitch, columns, taps, z)
            _add_filter_gradients(call, window, dz, count, columns, dtaps)
            _input_gradients(call, dz, count, columns, taps, dfinal, token - end + history, own)
            store(call.dx, locate(call.dx, batch, 0, token, first), count, width, own, pitch, scratch)
            for r in range(lag - 1, -1, -1):
                copy_row(later + r * pitch, dz + r * pitch, columns)
        clear(later + -history * pitch, history * pitch)  # The initial state has no outputs of its own.
        _input_gradients(call, later + -history * pitch, history, columns, taps, dfinal, start - end, inputs)
        store(call.dstate, locate(call.dstate, slot, 0, 0, first), history, width, inputs, pitch, scratch)
    store(call.dweight, locate(call.dweight, 0, 0, 0, first), call.width, width, dtaps, pitch, scratch)
    store(call.dbias, locate(call.dbias, 0, 0, 0, first), 1, width, dtaps + call.width * pitch, pitch, scratch)


_KERNEL = Kernel(_differentiate, Call)


def plan(
    problem: Problem, dy: Tensor, dfinal: Tensor | None, gradients: Sequence[Tensor | None], gpu: object
) -> list[Launch]:
    call, (batch, tokens, _) = describe(problem, dy, dfinal, gradients), dy.shape
    run = _KERNEL.bind(call)

    def start(tensors: Sequence[Any]) -> None:
        *views, offsets = tensors
        sequences = list_sequences(batch, tokens, offsets)
        use_huge_pages(views[6])
        sequences.zero_spare_rows(views[6:7])
        threads = threads_for(32 * call.channels * (sequences.tokens + sequences.size))
        tasks, span = split(call.channels, threads)
        workspace = SCRATCH + (3 * (call.width + call.history) + 2 * TOKENS + 3) * (span + 1)
        run(views, tasks, threads, workspace, table=sequences.address, sequences=sequences.size, span=span)

    return [Launch(start, (*problem[:4], dy, dfinal, *gradients, problem.cu_seqlens))]
