"""Plan the backward pass of any form."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.cpu import chunk_backward
from deltaflux.ops.delta_rule.cpu.call import describe, gate_view, rows_view, split, state_view
from deltaflux.ops.delta_rule.cpu.gradients import Backward
from deltaflux.ops.delta_rule.problem import TENSORS, Gradients, Problem
from deltaflux.runtime.cpu.kernel import Launch, threads_for, use_huge_pages
from deltaflux.runtime.cpu.sequences import list_sequences
from deltaflux.runtime.cpu.vectors import LANES, vectors

_SEGMENT_BYTES = 2**25
"""A sequence whose snapshots fit one segment runs forward once, not twice. A thread may spend this much on that."""


def _parts(total: Tensor, count: int) -> Tensor:
    """Where `count` tasks put their terms of each head of a gradient [B, T, heads, ...]."""
    batch, tokens, heads, *rest = total.shape
    return total if count == 1 else total.new_empty(batch, tokens, heads * count, *rest, dtype=torch.float32)


def _run(options: tuple[Any, ...], tensors: Sequence[Any]) -> None:
    problem = Problem(*tensors[:TENSORS], *options)
    grad_o, grad_final_state, gradients = *tensors[TENSORS : TENSORS + 2], Gradients(*tensors[TENSORS + 2 :])
    batch, tokens, heads, _ = problem.v.shape
    sequences = list_sequences(batch, tokens, problem.cu_seqlens)
    call = describe(problem, grad_o, grad_final_state)
    threads = threads_for(8 * heads * call.keys * call.values * (sequences.tokens + sequences.size))
    parts = split(call, sequences.tokens, sequences.longest, threads)
    call = call._replace(table=sequences.address, members=parts.members, slices=parts.slices)
    chunks = max(1, vectors(sequences.longest))
    budget = min(_SEGMENT_BYTES, 4 * sum(x.numel() for x in problem[:3]) // threads)  # No more than float32 inputs.
    fits = chunks * chunk_backward.snapshot_size(call, parts) * 4 * LANES <= budget
    segment = chunks if fits else math.isqrt(chunks)

    q, k = (_parts(x, parts.tasks // x.shape[2]) for x in (gradients.q, gradients.k))
    g, beta = (_parts(x, parts.slices) for x in (gradients.g, gradients.beta))
    A_log, dt_bias = (x if x is None else g.new_empty(g.shape, dtype=torch.float32) for x in gradients[5:7])
    written = [x for x in (q, k, gradients.v, g, beta, A_log, dt_bias) if x is not None]
    use_huge_pages(*written, gradients.initial_state)
    sequences.zero_spare_rows(written)
    views = (*map(rows_view, (q, k, gradients.v)), *map(gate_view, (g, beta, A_log, dt_bias)))
    initial = state_view(problem, gradients.initial_state)
    backward = Backward._make((call, *views, initial, segment))
    workspace = chunk_backward.workspace(call, parts, segment, chunks)
    chunk_backward.KERNEL.bind(backward)((), parts.tasks * sequences.size, threads, workspace)

    for total, terms in ((gradients.q, q), (gradients.k, k), (gradients.g, g), (gradients.beta, beta)):
        if terms is not total:
            total.copy_(terms.unflatten(2, (total.shape[2], -1)).sum(3))
    for parameter, each in ((gradients.A_log, A_log), (gradients.dt_bias, dt_bias)):
        if parameter is not None and each is not None:
            parameter.copy_(each.unflatten(2, (heads, -1)).sum((0, 1, 3)))


def plan(problem: Problem, grad_o: Tensor, grad_final_state: Tensor | None, gradients: Gradients) -> list[Launch]:
    return [Launch(partial(_run, problem[TENSORS:]), (*problem[:TENSORS], grad_o, grad_final_state, *gradients))]
