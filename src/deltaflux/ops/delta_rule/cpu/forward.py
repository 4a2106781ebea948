"""Plan a call of any form."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.cpu import chunk_forward, recurrent
from deltaflux.ops.delta_rule.cpu.call import Split, describe, split
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.cpu.kernel import Launch, threads_for, use_huge_pages
from deltaflux.runtime.cpu.sequences import list_sequences
from deltaflux.runtime.pools import Checkpoints, Slots, as_slots, resolve, resolve_checkpoints
from deltaflux.runtime.sequences import check_checkpoints


def _list_stops(
    checkpoints: Checkpoints, slots: Tensor | Slots | None, offsets: Tensor | None, tokens: int, pool: Tensor
) -> Tensor:
    """The table `Call.stops`. Bad checkpoints raise."""
    routes = resolve(as_slots(torch.arange(len(pool), device="cpu") if slots is None else slots), len(pool))
    check_checkpoints(checkpoints, offsets, tokens, routes, pool)
    return torch.stack(resolve_checkpoints(checkpoints, routes.padding), dim=2).contiguous()


def plan(problem: Problem, o: Tensor, final_state: Tensor | None) -> list[Launch]:
    decode, chunked, in_place = problem.form == "decode", problem.chunked, problem.in_place
    final, checkpoints = problem.pool if in_place else final_state, problem.checkpoints
    call = describe(problem, o, final)
    # Token by token, heads share nothing, so any that are neighbours can share a task.
    module, grouping = (chunk_forward, call) if chunked else (recurrent, call._replace(group=call.heads))
    run = module.KERNEL.bind(call)
    batch, tokens, heads, values = problem.v.shape
    pool, work = 0 if final is None else final.shape[0], 3 * heads * call.keys * values
    dense, padding = list_sequences(batch, tokens, None), problem.padding
    routed = padding != -1 or problem.write_indices is not None or problem.fresh is not None

    @functools.lru_cache(8)
    def schedule(total: int, longest: int, threads: int) -> tuple[Split, int]:
        parts = split(grouping, total, longest, threads)
        return parts, module.workspace(call, parts)

    def start(tensors: Sequence[Any]) -> None:
        o, final, kept, offsets, read, write, fresh, stop_tokens, stop_slots = tensors[8:]
        sequences, slots = dense, Slots(read, write, fresh, padding) if routed else read
        if offsets is not None or read is not None:
            sequences = list_sequences(batch, tokens, offsets, slots, pool, decode)
        kernel = run
        if stop_tokens is not None:
            stops = _list_stops(Checkpoints(kept, stop_tokens, stop_slots), slots, offsets, tokens, final)
            kernel = functools.partial(run, stops=stops.data_ptr(), stop_count=stops.shape[1])
        if sequences.spare:
            sequences.zero_spare_rows([o])
        if not in_place:
            use_huge_pages(o, final)
        table, count, total, longest, _ = sequences
        threads = threads_for(work * (total + count))
        (members, slices, _, tasks), workspace = schedule(total, longest, threads)
        kernel(tensors, tasks * count, threads, workspace, table=table.buffer_info()[0], members=members, slices=slices)

    kept, *stops = checkpoints or (None, None, None)
    indices = (problem.cu_seqlens, problem.state_indices, problem.write_indices, problem.fresh, *stops)
    return [Launch(start, (*problem.differentiable, o, final, kept, *indices))]
