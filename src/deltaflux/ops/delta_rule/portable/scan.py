"""The launches of a chunked scan: the tiles, then for long sequences their summaries and cuts, and the scan itself."""

from functools import partial

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.kernel_arguments import plan_guard, pool_arguments, strided_rows, unit_of
from deltaflux.ops.delta_rule.portable import compose, tiles
from deltaflux.ops.delta_rule.portable.config import choose_config, choose_formats, choose_schedule
from deltaflux.ops.delta_rule.portable.kernel import triton_chunk_scan
from deltaflux.ops.delta_rule.portable.prepared import new_prepared
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def plan_scan(problem: Problem, scan: Scan, gpu: Gpu, every: bool) -> list[Launch]:
    """With `every`, all that any length could launch."""
    (_, tokens, heads, values), (_, _, key_heads, keys) = problem.v.shape, problem.k.shape
    config, formats = choose_config(problem, gpu), choose_formats(problem, training=scan.states is not None)
    schedule = choose_schedule(problem, config, gpu, every)
    prepared = new_prepared(problem, scan.o, config, formats, scan.reverse)
    carried = problem.v.new_empty(schedule.cuts, heads, 2 * values + keys, keys, dtype=torch.float32)

    inputs = (*strided_rows(problem.q), *strided_rows(problem.k), *strided_rows(scan.v))
    workspace, pool = (carried, prepared.matrices, prepared.factors), pool_arguments(problem, scan)
    offsets = None if problem.cu_seqlens is None else problem.cu_seqlens.contiguous()
    counts = (offsets, scan.edges, problem.sequences, *schedule, tokens, heads, heads // key_heads)
    layouts = (bool(problem.state_v_first), unit_of(problem.k), unit_of(scan.v))
    slices = -(-values // config.values)
    whole = Launch(
        triton_chunk_scan,
        programs=(schedule.cuts + problem.sequences) * heads * slices,
        arguments=(*inputs, scan.o, scan.solved, scan.states, *workspace, *pool, *counts),
        constants=(keys, values, *layouts, *config, prepared.copies, *formats, scan.reverse),
        warps=config.values // 16,
        stages=config.stages,
        scratch=(carried,),
    )
    launches = [tiles.plan(problem, prepared, config, formats, scan.reverse, gpu)]
    if schedule.cuts:
        opening = (None, *pool[1:3], None, *pool[4:])  # Neither the final state nor checkpoints.
        summary = whole._replace(
            programs=schedule.cuts * heads * (slices + -(-keys // config.values)),
            arguments=(*inputs, None, None, None, *workspace, *opening, *counts),
            scratch=(),
        )
        launches.append(summary)
    if schedule.cuts > 1:
        launches.append(compose.plan(problem, carried, schedule, scan.reverse, gpu))
    # The guard comes last, because the rows that it zeroes may hold tiles until then.
    return [*launches, whole, *([] if scan.reverse else plan_guard(problem, scan.o, overlap=False))]


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu, every: bool = False) -> list[Launch]:
    return plan_scan(problem, Scan(problem.v, o, problem.initial_state, final_state), gpu, every)


plans = partial(plan, every=True)
