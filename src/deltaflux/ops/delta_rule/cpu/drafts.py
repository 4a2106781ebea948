"""Decode with drafts or a cache. Deferring gains nothing here, so pending entries are applied before anything else."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from deltaflux.ops.delta_rule.cpu import forward, recurrent
from deltaflux.ops.delta_rule.cpu.call import Call, describe, find_route, find_task, split, state_view
from deltaflux.ops.delta_rule.cpu.chunks import BETA, FIXED, GATE, load_gates
from deltaflux.ops.delta_rule.cpu.log import Entries, describe_log, flusher
from deltaflux.ops.delta_rule.cpu.recurrent import (
    State,
    find_matrix,
    in_place,
    load_unit,
    padded_height,
    place,
    stage,
    step,
)
from deltaflux.ops.delta_rule.log import Log, pack
from deltaflux.ops.delta_rule.speculation import Step
from deltaflux.ops.drafts.cpu import list_rows, list_visits
from deltaflux.ops.drafts.problem import Drafts
from deltaflux.runtime.cpu.kernel import Kernel, Launch, threads_for
from deltaflux.runtime.cpu.panels import clear
from deltaflux.runtime.cpu.sequences import list_sequences
from deltaflux.runtime.cpu.vectors import LANES, Rows, jit, out_of_line, vectors
from deltaflux.runtime.cpu.views import View, integer_at, locate, read_matrix, write_matrix, write_strided
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.pools import Slots

_LOG2_E = 1 / math.log(2)


class _Drafts(NamedTuple):
    rule: Call
    steps: View
    log: Entries
    visits: int  # The address of `Visits.table`.


@jit
def _verify(drafts: _Drafts, index: int, w: Rows) -> None:
    """The starting state is copied to `base` if a step could overwrite its slot. Draft t takes entry t of a log."""
    out_of_line()
    call, log, table = drafts.rule, drafts.log, drafts.visits
    batch, start, end, _, first, part, column, values, panels, depth = find_task(call, index)
    slot, number = find_route(call, index)
    q = w + FIXED
    k = q + vectors(call.keys)
    u = k + vectors(call.keys)
    o = u + panels
    base = o + 2 * panels
    latest, by_values = base + panels * depth, call.initial.row < call.initial.column

    for head in range(first, first + call.members):
        if number < 0:
            clear(o, panels)
            write_matrix(call.o, locate(call.o, batch, head, start, column), end - start, values, o, 0, 1)
            continue
        source, key_head = integer_at(table, 3 * number), head // call.group
        matrix = find_matrix(call.initial, source, head, column, call.keys, values, by_values)
        direct = in_place(matrix) and drafts.steps.address != call.initial.address
        if not direct:
            stage(matrix, base)
        if source < 0 and log.updates.address:
            write_strided(find_matrix(call.initial, slot, head, column, call.keys, values, by_values), base)
        for visit in range(integer_at(table, 3 * number + 1), integer_at(table, 3 * number + 2), 3):
            t, step_slot = integer_at(table, visit), integer_at(table, visit + 2)
            old, pitch = place(matrix, base, direct) if t == 0 or integer_at(table, visit + 1) else (latest, matrix[6])
            load_gates(call, w, batch, head, start + t, 1)
            key = locate(call.k, batch, key_head, start + t, 0)
            load_unit(call, call.q, locate(call.q, batch, key_head, start + t, 0), q, call.scale)
            factor = load_unit(call, call.k, key, k, 1.0)
            read_matrix(call.v, locate(call.v, batch, head, start + t, column), 1, values, u, 1, 1)
            state = State(old, pitch, latest, matrix[6], padded_height(matrix), matrix[6])
            step(state, by_values, q, k, u, o, w[GATE, 0], w[BETA, 0])
            write_matrix(call.o, locate(call.o, batch, head, start + t, column), 1, values, o, 1, 1)
            write_strided(find_matrix(drafts.steps, step_slot, head, column, call.keys, values, by_values), latest)
            if log.updates.address:
                for c in range(panels):
                    u[c] *= factor
                write_matrix(log.updates, locate(log.updates, slot, head, t, column), 1, values, u, 1, 1)
            if log.updates.address and part == 0:
                w[GATE] *= _LOG2_E
                write_matrix(log.decays, locate(log.decays, slot, head, t, 0), 1, 1, w + GATE, 1, 1)
            if log.updates.address and part == 0 and head % call.group == 0:
                read_matrix(call.k, key, 1, call.keys, k, 1, 1)
                write_matrix(log.logged_keys, locate(log.logged_keys, slot, key_head, t, 0), 1, call.keys, k, 1, 1)


_KERNEL = Kernel(_verify, _Drafts)


def plan(problem: Step, gpu: Gpu) -> list[Launch]:
    rule, (o, _), bounds, drafting = problem.rule, problem.rule.new_outputs(), problem.bounds, problem.drafting
    (batch, tokens, heads, values), size, padding = o.shape, len(rule.pool), rule.padding
    flush = None if problem.log is None else flusher(rule.pool, problem.log, rule.state_v_first)
    call = describe(rule, o, None)
    steps = problem.drafts.pool(rule.pool)
    run = _KERNEL.bind(_Drafts(call, state_view(rule, steps), describe_log(problem.log), 0)) if drafting else None

    def start(tensors: Sequence[Any]) -> None:
        *views, offsets, read, fresh = tensors[:12]
        state, o, drafts, log = *views[7:], Drafts(*tensors[12:16]), Log(*tensors[16:])
        slots = None if read is None else Slots(read, None, fresh, padding)
        sequences = list_sequences(batch, tokens, offsets, slots, size, not drafting)
        visits = list_visits(drafts, bounds, offsets, tokens, sequences) if drafting else None
        if flush is not None:
            used, marks, paths = [row[3] for row in list_rows(sequences)], log.marks.numpy(), log.paths.numpy()
            flush(state, log, used)
            for slot in used:
                own = [] if visits is None else visits.paths[slot]
                marks[slot], paths.view(np.uint64)[slot, : len(own)] = pack(0, 0, len(own)), own
        if run is not None and visits is not None:
            sequences.zero_spare_rows([o])
            threads = threads_for(3 * heads * call.keys * values * (sequences.tokens + sequences.size))
            parts = split(call._replace(group=heads), sequences.tokens, sequences.longest, threads)
            workspace = recurrent.workspace(call, parts) + parts.span * LANES * vectors(call.keys)
            given = (*views, None, None, drafts.pool(state), *log[:3])
            tables = {"table": sequences.address, "visits": visits.address}
            run(given, parts.tasks * sequences.size, threads, workspace, members=parts[0], slices=parts[1], **tables)

    indices = (rule.cu_seqlens, rule.state_indices, rule.fresh)
    launch = Launch(start, (*rule.differentiable, o, *indices, *problem.drafts, *(problem.log or (None,) * 5)))
    return [launch] if drafting else [launch, *forward.plan(rule, o, None)]
