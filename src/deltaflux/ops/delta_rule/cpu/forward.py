"""Plan a call of any form."""

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deltaflux.ops.delta_rule.cpu import chunk_forward, recurrent
from deltaflux.ops.delta_rule.cpu.call import Split, describe, split
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.cpu.kernel import Launch, threads_for, use_huge_pages
from deltaflux.runtime.cpu.sequences import list_sequences


def plan(problem: Problem, o: Tensor, final_state: Tensor | None) -> list[Launch]:
    decode, chunked = problem.form == "decode", problem.form == "chunk"
    final = problem.initial_state if decode else final_state
    call = describe(problem, o, final)
    # Token by token, heads share nothing, so any that are neighbours can share a task.
    module, grouping = (chunk_forward, call) if chunked else (recurrent, call._replace(group=call.heads))
    run = module.KERNEL.bind(call)
    batch, tokens, heads, values = problem.v.shape
    pool, work = 0 if final is None else final.shape[0], 3 * heads * call.keys * values
    dense = list_sequences(batch, tokens, None)

    @functools.lru_cache(8)
    def schedule(total: int, longest: int, threads: int) -> tuple[Split, int]:
        parts = split(grouping, total, longest, threads)
        return parts, module.workspace(call, parts)

    def start(tensors: Sequence[Any]) -> None:
        o, final, offsets, indices = tensors[-4:]
        sequences = dense
        if offsets is not None or indices is not None:
            sequences = list_sequences(batch, tokens, offsets, indices, pool, decode)
            sequences.zero_spare_rows([o])
        if not decode:
            use_huge_pages(o, final)
        table, count, total, longest, _ = sequences
        threads = threads_for(work * (total + count))
        (members, slices, _, tasks), workspace = schedule(total, longest, threads)
        run(tensors, tasks * count, threads, workspace, table=table.buffer_info()[0], members=members, slices=slices)

    return [Launch(start, (*problem.differentiable, o, final, problem.cu_seqlens, problem.state_indices))]
