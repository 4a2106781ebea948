"""Plan a call of any form."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from deltaflux.ops.delta_rule.cpu import chunk_forward, recurrent
from deltaflux.ops.delta_rule.cpu.call import describe, split
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.cpu.kernel import Launch, threads_for, use_huge_pages
from deltaflux.runtime.cpu.sequences import list_sequences


def plan(problem: Problem, o: Tensor, final_state: Tensor | None) -> list[Launch]:
    decode, chunked = problem.form == "decode", problem.form == "chunk"
    final = problem.initial_state if decode else final_state
    call = describe(problem, o, final)
    layout = call if chunked else call._replace(group=1)  # Token by token, heads share nothing.
    module = chunk_forward if chunked else recurrent
    run = module.KERNEL.bind(call)
    batch, tokens = problem.v.shape[:2]
    pool = 0 if final is None else final.shape[0]
    dense = list_sequences(batch, tokens, None)
    work = 3 * call.heads * call.keys * call.values

    def start(tensors: Sequence[Any]) -> None:
        *_, o, final, offsets, indices = tensors
        sequences = dense
        if offsets is not None or indices is not None:
            sequences = list_sequences(batch, tokens, offsets, indices, pool, decode)
            sequences.zero_spare_rows([o])
        if not decode:
            use_huge_pages(o)
            if final is not None:
                use_huge_pages(final)
        threads = threads_for(work * (sequences.tokens + sequences.size))
        parts = split(layout, sequences, threads)
        tasks, workspace = parts.tasks * sequences.size, module.workspace(call, parts)
        run(tensors, tasks, threads, workspace, table=sequences.address, members=parts.members, slices=parts.slices)

    return [Launch(start, (*problem.differentiable, o, final, problem.cu_seqlens, problem.state_indices))]
