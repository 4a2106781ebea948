"""One kernel for the convolution and for its update."""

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
from deltaflux.ops.causal_conv.problem import Problem, Update
from deltaflux.runtime.cpu.kernel import Kernel, Launch, threads_for, use_huge_pages
from deltaflux.runtime.cpu.panels import clear, prefetch_tiles
from deltaflux.runtime.cpu.sequences import list_sequences, sequence
from deltaflux.runtime.cpu.vectors import LANES, Rows, jit, sigmoid, vectors
from deltaflux.runtime.cpu.views import locate, write_matrix


@jit
def _convolve(call: Call, index: int, scratch: Rows) -> None:
    """`inputs` holds the last L inputs and then the new ones."""
    first, pitch, history = index * call.span * LANES, call.span + 1, call.history
    width = min(call.channels - first, call.span * LANES)
    columns, taps = vectors(width), scratch + SCRATCH
    bias, z, inputs = taps + call.width * pitch, taps + (call.width + 1) * pitch, taps + (call.width + 2) * pitch
    load_filter(call, first, width, taps, pitch, scratch)
    for n in range(call.sequences):
        batch, start, end, slot = sequence(call.table, n)
        if slot >= 0:
            load(call.state, locate(call.state, slot, 0, 0, first), history, width, inputs, pitch, scratch)
        for token in range(start, end, TOKENS):
            count = min(end - token, TOKENS)
            load(call.x, locate(call.x, batch, 0, token, first), count, width, inputs + history * pitch, pitch, scratch)
            for t in range(count):
                prefetch_tiles(call.x, locate(call.x, batch, 0, token + TOKENS, first), TOKENS, width, t, TOKENS)
                window = inputs + (history + t + 1 - call.width) * pitch
                convolve(z, bias, window, pitch, taps, pitch, call.width, columns)
                if slot < 0:
                    clear(z, columns)
                elif call.silu:
                    for c in range(columns):
                        z[c] *= sigmoid(z[c])
                write_matrix(call.y, locate(call.y, batch, 0, token + t, first), 1, width, z, 0, 1)
            for r in range(history):
                copy_row(inputs + r * pitch, inputs + (r + count) * pitch, columns)
        if slot >= 0:
            store(call.final, locate(call.final, slot, 0, 0, first), history, width, inputs, pitch, scratch)


_KERNEL = Kernel(_convolve, Call)


def plan(problem: Problem | Update, y: Tensor, final: Tensor | None) -> list[Launch]:
    offsets, slots = (None, problem.state_indices) if isinstance(problem, Update) else (problem.cu_seqlens, None)
    final = problem.state if isinstance(problem, Update) else final
    call, batch, tokens = describe(problem, y, final), len(y), y.shape[1] if y.dim() == 3 else 1
    run, dense, pool = _KERNEL.bind(call), list_sequences(batch, tokens, None), 0 if final is None else len(final)

    def start(tensors: Sequence[Any]) -> None:
        *views, offsets, slots = tensors
        sequences = dense if offsets is None and slots is None else list_sequences(batch, tokens, offsets, slots, pool)
        use_huge_pages(views[4])
        sequences.zero_spare_rows(views[4:5])
        threads = threads_for(16 * call.channels * (sequences.tokens + sequences.size))
        tasks, span = split(call.channels, threads)
        workspace = SCRATCH + (call.width + 2 + call.history + TOKENS) * (span + 1)
        run(views, tasks, threads, workspace, table=sequences.address, sequences=sequences.size, span=span)

    return [Launch(start, (*problem[:4], y, final, offsets, slots))]
