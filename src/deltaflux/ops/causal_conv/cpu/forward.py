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
from deltaflux.ops.causal_conv.problem import Problem, Update, as_rows
from deltaflux.ops.drafts.cpu import list_visits
from deltaflux.ops.drafts.problem import Drafts
from deltaflux.runtime.cpu.kernel import Kernel, Launch, threads_for, use_huge_pages
from deltaflux.runtime.cpu.panels import clear, prefetch_tiles
from deltaflux.runtime.cpu.sequences import list_sequences, route, sequence
from deltaflux.runtime.cpu.vectors import LANES, Rows, jit, out_of_line, sigmoid, vectors
from deltaflux.runtime.cpu.views import integer_at, locate, write_matrix
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.pools import Slots


@jit
def _advance(call: Call, batch: int, start: int, end: int, first: int, live: bool, scratch: Rows) -> None:
    """Take some tokens. `inputs` holds the last L inputs and then the new ones."""
    out_of_line()
    pitch, history, width = call.span + 1, call.history, min(call.channels - first, call.span * LANES)
    columns, taps = vectors(width), scratch + SCRATCH
    bias, z, inputs = taps + call.width * pitch, taps + (call.width + 1) * pitch, taps + (call.width + 2) * pitch
    for token in range(start, end, TOKENS):
        count = min(end - token, TOKENS)
        load(call.x, locate(call.x, batch, 0, token, first), count, width, inputs + history * pitch, pitch, scratch)
        for t in range(count):
            prefetch_tiles(call.x, locate(call.x, batch, 0, token + TOKENS, first), TOKENS, width, t, TOKENS)
            window = inputs + (history + t + 1 - call.width) * pitch
            convolve(z, bias, window, pitch, taps, pitch, call.width, columns)
            if not live:
                clear(z, columns)
            elif call.silu:
                for c in range(columns):
                    z[c] *= sigmoid(z[c])
            write_matrix(call.y, locate(call.y, batch, 0, token + t, first), 1, width, z, 0, 1)
        for r in range(history):
            copy_row(inputs + r * pitch, inputs + (r + count) * pitch, columns)


@jit
def _convolve(call: Call, index: int, scratch: Rows) -> None:
    """Drafts keep the starting state in `base`, as a step may overwrite its slot."""
    first, pitch, history = index * call.span * LANES, call.span + 1, call.history
    width, inputs = min(call.channels - first, call.span * LANES), scratch + (SCRATCH + (call.width + 2) * pitch)
    base, size, visits = inputs + (history + TOKENS) * pitch, history * pitch, call.visits
    load_filter(call, first, width, scratch + SCRATCH, pitch, scratch)
    for n in range(call.sequences):
        (batch, start, end, source), (target, number) = sequence(call.table, n), route(call.table, n)
        drafting = visits != 0 and number >= 0
        source = integer_at(visits, 3 * number) if drafting else source
        if source >= 0:
            load(call.state, locate(call.state, source, 0, 0, first), history, width, inputs, pitch, scratch)
        else:
            clear(inputs, size)
        if not drafting:
            _advance(call, batch, start, end, first, number >= 0, scratch)
            if target >= 0:
                store(call.final, locate(call.final, target, 0, 0, first), history, width, inputs, pitch, scratch)
            continue
        copy_row(base, inputs, size)
        for visit in range(integer_at(visits, 3 * number + 1), integer_at(visits, 3 * number + 2), 3):
            token, target = start + integer_at(visits, visit), integer_at(visits, visit + 2)
            copy_row(inputs, base, size * integer_at(visits, visit + 1))
            _advance(call, batch, token, token + 1, first, number >= 0, scratch)
            if target >= 0:
                store(call.final, locate(call.final, target, 0, 0, first), history, width, inputs, pitch, scratch)


_KERNEL = Kernel(_convolve, Call)


def plan(problem: Problem | Update, y: Tensor, final: Tensor | None) -> list[Launch]:
    update = problem if isinstance(problem, Update) else None
    indices = (
        (None,) * 7 if update is None else (update.state_indices, update.write_indices, update.fresh, *update.drafts)
    )
    padding, bounds = (-1, None) if update is None else (update.padding, update.bounds if update.drafting else None)
    call, (batch, tokens, _) = describe(problem, y, final), as_rows(problem, y).shape
    run, dense, pool = _KERNEL.bind(call), list_sequences(batch, tokens, None), len(update.state) if update else 0

    def start(tensors: Sequence[Any]) -> None:
        views, (offsets, read, write, fresh), sequences = tensors[:6], tensors[6:10], dense
        if offsets is not None or read is not None:
            slots = None if read is None else Slots(read, write, fresh, padding)
            sequences = list_sequences(batch, tokens, offsets, slots, pool)
        visits = None if bounds is None else list_visits(Drafts(*tensors[10:]), bounds, offsets, tokens, sequences)
        use_huge_pages(views[4])
        if sequences.spare:
            sequences.zero_spare_rows([views[4].view(batch, tokens, -1)])
        threads = threads_for(16 * call.channels * (sequences.tokens + sequences.size))
        tasks, span = split(call.channels, threads)
        workspace = SCRATCH + (call.width + 2 + 2 * call.history + TOKENS) * (span + 1)
        tables = {"table": sequences.address, "visits": visits.address if visits else 0}
        run(views, tasks, threads, workspace, sequences=sequences.size, span=span, **tables)

    return [Launch(start, (*problem[:4], y, final, problem.cu_seqlens, *indices))]


def plan_update(update: Update, gpu: Gpu) -> list[Launch]:
    assert update.out is not None
    return plan(update, update.out, update.step_pool)
