"""What the kernels are given, and how a call is cut into tasks."""

import functools
from typing import NamedTuple

from torch import Tensor

from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.cpu.sequences import route, sequence
from deltaflux.runtime.cpu.vectors import LANES, jit, vectors
from deltaflux.runtime.cpu.views import View, view

_PREPARATION = 1.5
"""Loading a chunk's queries and keys and multiplying them takes as long as this many panels of the state."""


class Call(NamedTuple):
    """In the backward kernel, `o` and `final` are the gradients of the results."""

    q: View  # Rows are tokens.
    k: View
    v: View
    g: View  # Columns are tokens.
    beta: View
    A_log: View
    dt_bias: View
    initial: View  # Rows go along K.
    o: View
    final: View
    checkpoints: View
    heads: int
    group: int
    keys: int
    values: int
    normalize: int
    beta_range: int
    scale: float
    # These are set for each run.
    table: int  # The address of a row for each sequence, which `sequence` reads.
    members: int  # A task has this many value heads, in chunks all of one key head,
    slices: int  # and one of this many slices of V.
    stops: int  # The address of [N, stop_count, 2]: the token and the row of each checkpoint.
    stop_count: int


def rows_view(x: Tensor | None) -> View:
    """Of [B, T, heads, columns]."""
    return view(x, 0, 2, 1, 3)


def gate_view(x: Tensor | None) -> View:
    """Of [B, T, HV]."""
    return view(x, 0, 2, None, 1)


def state_view(problem: Problem, x: Tensor | None) -> View:
    return view(x, 0, 1, 3, 2) if problem.state_v_first else view(x, 0, 1, 2, 3)


def describe(problem: Problem, o: Tensor, final: Tensor | None) -> Call:
    _, _, heads, values = problem.v.shape
    _, _, key_heads, keys = problem.k.shape
    views = (
        *map(rows_view, (problem.q, problem.k, problem.v)),
        *map(gate_view, (problem.g, problem.beta)),
        *(view(x, None, 0, None, None) for x in (problem.A_log, problem.dt_bias)),
        state_view(problem, problem.initial_state),
        rows_view(o),
        state_view(problem, final),
        state_view(problem, None if problem.checkpoints is None else problem.checkpoints.states),
    )
    options = (problem.use_qk_l2norm_in_kernel, problem.beta_range, problem.query_scale)
    return Call._make((*views, heads, heads // key_heads, keys, values, *options, 0, 1, 1, 0, 0))


class Split(NamedTuple):
    members: int
    slices: int
    span: int  # The panels, of 16 columns of V, in a slice.
    tasks: int  # For each sequence.


@functools.lru_cache(256)
def _best_split(heads: int, group: int, panels: int, sequences: float, threads: int) -> Split:
    options = [(members, panels) for members in range(group, 1, -1) if group % members == 0]
    options += [(1, span) for span in range(panels, 0, -1) if span == -(-panels // -(-panels // span))]
    splits = [Split(m, -(-panels // span), span, heads // m * -(-panels // span)) for m, span in options]
    return min(splits, key=lambda x: -(-x.tasks * sequences // threads) * (x.members * x.span + _PREPARATION))


def split(call: Call, tokens: int, longest: int, threads: int) -> Split:
    """The tasks that end soonest. Small ones keep more threads busy, but each prepares the queries and keys again."""
    as_long = tokens / longest if longest else 1
    return _best_split(call.heads, call.group, vectors(call.values), as_long, threads)


class Task(NamedTuple):
    batch: int
    start: int
    end: int
    slot: int  # To read, or -1.
    head: int  # The first of its value heads.
    part: int  # Its slice of V,
    column: int  # which starts here,
    width: int
    panels: int
    depth: int  # K, rounded up to whole tiles.


@jit
def find_task(call: Call, index: int) -> Task:
    rest, part = index // call.slices, index % call.slices
    groups, width = call.heads // call.members, (vectors(call.values) + call.slices - 1) // call.slices * LANES
    batch, start, end, slot = sequence(call.table, rest // groups)
    head, column, width = rest % groups * call.members, part * width, min(width, call.values - part * width)
    return Task(batch, start, end, slot, head, part, column, width, vectors(width), vectors(call.keys) * LANES)


@jit
def find_route(call: Call, index: int) -> tuple[int, int]:
    """The `route` of a task's sequence."""
    return route(call.table, index // call.slices // (call.heads // call.members))


@jit
def in_slot(task: Task, slot: int) -> Task:
    batch, start, end, _, head, part, column, width, panels, depth = task
    return Task(batch, start, end, slot, head, part, column, width, panels, depth)
