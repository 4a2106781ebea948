"""The launches of the scan kernel for a schedule. Each may start while the one before it runs."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.device.hopper.chunks import ChunkDescriptor
from deltaflux.ops.delta_rule.hopper import compose, order, schedule
from deltaflux.ops.delta_rule.hopper.kernel import hopper_chunk_scan
from deltaflux.ops.delta_rule.hopper.schedule import NARROW, WIDE, Config, Schedule, slices, summarising, widest
from deltaflux.ops.delta_rule.kernel_arguments import gate_arguments, plan_guard, pool_arguments, shared_constants
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def new_maps(problem: Problem, cuts: int) -> Tensor:
    """Each is stored as its `bfloat16_parts`."""
    keys = problem.k.shape[3]
    return problem.v.new_empty(cuts, problem.v.shape[2], 2, keys, keys, dtype=torch.bfloat16)


class Workspace(NamedTuple):
    """The kernel explains these."""

    carried: Tensor
    maps: Tensor | None = None
    order: Tensor | None = None
    flags: Tensor | None = None


def _launch(
    problem: Problem,
    scan: Scan,
    gpu: Gpu,
    chosen: Schedule,
    workspace: Workspace,
    config: Config,
    units: int,
    by_cut: bool,
) -> Launch:
    """A summary has no order. The first launch of a call waits for what was there before, unless that is the guard."""
    (_, _, heads, values), keys, summary = problem.v.shape, problem.k.shape[3], workspace.order is None
    width = 64 if keys <= 64 else 128
    if summary:
        problem, scan = problem._replace(form="chunk"), Scan(scan.v, None, None, None, reverse=scan.reverse)
    o, y, states = scan.o, scan.solved, scan.states
    descriptors = [
        None if x is None else ChunkDescriptor(x, columns)
        for x, columns in ((problem.q, width), (problem.k, width), (scan.v, 64), (o, 64), (y, 64), (states, 64))
    ]
    tensors = (o, y, *pool_arguments(problem, scan), *workspace)
    parts = slices(values, config) + (0 if workspace.maps is None else slices(keys, config))
    first = summary or not (chosen.cuts or (config == WIDE and chosen.narrow))
    waits = first and (chosen.ordered or scan.reverse or problem.cu_seqlens is None or (summary and not by_cut))
    # Turns cost registers, so without them the kernel is compiled apart.
    turns = chosen.turns if chosen.turns > 1 and not by_cut and config == widest(problem) else None
    singles = units if turns is None else min(chosen.singles, units)
    counts = (scan.edges, problem.sequences, gpu.processors, int(waits), int(by_cut), *map(int, chosen[:-1]), turns)
    stages = config.depths if states is None else config.saving_depths
    mixed = chosen.cuts or 0 < chosen.narrow < problem.sequences
    warps = (*[4] * len(config.registers), 1, 1, 1)
    return Launch(
        hopper_chunk_scan,
        programs=(singles * heads + (units - singles) * heads // chosen.turns) * parts,
        arguments=(*descriptors, *tensors, *counts, *gate_arguments(problem)),
        constants=(
            *shared_constants(problem),
            *config[:2],
            warps,
            stages,
            (*config.registers, 32, 32, 32),
            scan.reverse,
        ),
        warps=4,
        dependent=True,
        paired=bool(scan.reverse or (mixed and (summary or not by_cut))),
    )


def plan_scan(
    problem: Problem, scan: Scan, gpu: Gpu, every: bool, maps: Tensor | None = None, flags: Tensor | None = None
) -> list[Launch]:
    """A forward scan that cuts fills `maps`, or its own if there are none; a reverse one reads them."""
    chosen = schedule.schedules(problem, scan, gpu, every)
    return [launch for each in chosen for launch in _plan_schedule(problem, scan, gpu, each, maps, flags)]


def _plan_schedule(
    problem: Problem, scan: Scan, gpu: Gpu, chosen: Schedule, maps: Tensor | None, flags: Tensor | None
) -> list[Launch]:
    (_, _, heads, values), keys, offsets = problem.v.shape, problem.k.shape[3], problem.cu_seqlens
    carried = problem.v.new_empty(chosen.cuts, heads, values, keys, dtype=torch.float32)
    places = problem.v.new_empty(problem.sequences * chosen.ordered, dtype=torch.int32)
    scratch: tuple[Tensor, ...] = (carried, places)
    launch, workspace = partial(_launch, problem, scan, gpu, chosen), Workspace(carried, None, places, flags)

    launches = [] if scan.reverse else plan_guard(problem, scan.o, overlap=True)
    if offsets is not None and chosen.ordered:
        launches.append(order.plan(offsets, places, after_guard=not scan.reverse))
    if chosen.cuts:
        if maps is None or not len(maps):
            maps = new_maps(problem, chosen.cuts)
            scratch += (maps,)
        config, wanted = (NARROW, None) if scan.reverse else (summarising(problem), maps)
        launches.append(launch(Workspace(carried, wanted), config, chosen.cuts - 1, True))
    if chosen.narrow:
        launches.append(launch(workspace, NARROW, chosen.narrow, False))
    if widest(problem) == WIDE and (chosen.narrow < problem.sequences or chosen.shortest >= 0):
        launches.append(launch(workspace, WIDE, problem.sequences, False))
    if maps is not None and chosen.cuts:
        launches.append(compose.plan(problem, carried, maps, chosen.spacing, chosen.longest, scan.reverse, gpu))
        launches.append(launch(workspace, schedule.after_cuts(problem, gpu, chosen.cuts), chosen.cuts, True))
    return [*launches[:-1], launches[-1]._replace(scratch=scratch)]


def plan_summary(problem: Problem, scan: Scan, maps: Tensor | None, gpu: Gpu) -> list[Launch]:
    """Fill `scan.final_state` [N, HV, V, K] with each sequence's N, and `maps` with its M."""
    assert scan.final_state is not None
    config = NARROW if maps is None else summarising(problem)
    return [
        _launch(problem, scan, gpu, Schedule(0), Workspace(scan.final_state, maps), config, problem.sequences, False)
    ]


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu, every: bool = False) -> list[Launch]:
    return plan_scan(problem, Scan(problem.v, o, problem.initial_state, final_state), gpu, every)


plans = partial(plan, every=True)
