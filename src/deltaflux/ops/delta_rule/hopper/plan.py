"""The launches of the scan kernel for a schedule. Each may start while the one before it runs."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.device.hopper.chunks import ChunkDescriptor
from deltaflux.ops.delta_rule.hopper import compose, order, schedule
from deltaflux.ops.delta_rule.hopper.config import NARROW, WIDE, Config, summarising, widest
from deltaflux.ops.delta_rule.hopper.kernel import hopper_chunk_scan
from deltaflux.ops.delta_rule.hopper.schedule import Schedule
from deltaflux.ops.delta_rule.kernel_arguments import gate_arguments, plan_guard, pool_arguments, shared_constants
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def new_maps(problem: Problem, cuts: int) -> Tensor:
    """Each is stored as its `bfloat16_parts`."""
    keys = problem.k.shape[3]
    return problem.v.new_empty(cuts, problem.v.shape[2], 2, keys, keys, dtype=torch.bfloat16)


class _Pass(NamedTuple):
    """What the launches of one pass over the sequences share. The kernel explains the tensors."""

    problem: Problem
    scan: Scan
    gpu: Gpu
    chosen: Schedule
    carried: Tensor
    maps: Tensor | None = None
    order: Tensor | None = None  # A summary has none.
    flags: Tensor | None = None

    def summary(self, maps: Tensor | None, units: int, by_cut: bool, waits: bool) -> Launch:
        problem, scan = self.problem._replace(form="chunk"), self.scan
        bare = _Pass(problem, Scan(scan.v, scan.o, None, None, reverse=scan.reverse), *self[2:5], maps)
        return bare.launch(NARROW if maps is None else summarising(problem), units, by_cut, waits)

    def launch(self, config: Config, units: int, by_cut: bool, waits: bool) -> Launch:
        """With `waits`, its programs first wait for the launch before it."""
        problem, scan, gpu, chosen, *workspace = self
        (_, _, heads, values), keys, summary = problem.v.shape, problem.k.shape[3], self.order is None
        width, outputs = 64 if keys <= 64 else 128, (None if summary else scan.o, scan.solved)
        boxes = [(problem.q, width), (problem.k, width), *((x, 64) for x in (scan.v, *outputs, scan.states))]
        descriptors = [None if x is None else ChunkDescriptor(x, columns) for x, columns in boxes]
        tensors = (*outputs, *pool_arguments(problem, scan), *workspace)
        counts = (scan.edges, problem.sequences, gpu.processors, int(waits), int(by_cut), *map(int, chosen))
        beside_another = (chosen.cuts or 0 < chosen.narrow < problem.sequences) and (summary or not by_cut)
        return Launch(
            hopper_chunk_scan,
            programs=units * heads * (config.slices(values) + (0 if self.maps is None else config.slices(keys))),
            arguments=(*descriptors, *tensors, *counts, *gate_arguments(problem)),
            constants=(*shared_constants(problem), *config.constants(scan.states is not None), scan.reverse),
            warps=4,
            dependent=True,
            paired=bool(scan.reverse or beside_another),
        )


def plan_scan(
    problem: Problem, scan: Scan, gpu: Gpu, every: bool, maps: Tensor | None = None, flags: Tensor | None = None
) -> list[Launch]:
    """A forward scan that cuts fills `maps`, or its own if there are none; a reverse one reads them."""
    chosen = schedule.schedule_for(problem, scan, gpu, every)
    (_, _, heads, values), keys, offsets = problem.v.shape, problem.k.shape[3], problem.cu_seqlens
    carried = problem.v.new_empty(chosen.cuts, heads, values, keys, dtype=torch.float32)
    places = problem.v.new_empty(problem.sequences * chosen.ordered, dtype=torch.int32)
    scratch: tuple[Tensor, ...] = (carried, places)
    shared = _Pass(problem, scan, gpu, chosen, carried, None, places, flags)

    launches = [] if scan.reverse else plan_guard(problem, scan.o, overlap=True)
    if offsets is not None and chosen.ordered:
        launches.append(order.plan(offsets, places, after_guard=not scan.reverse))
    # The first scan waits for its inputs, unless it follows the guard alone, which has waited for them.
    waits, scans = chosen.ordered or not launches, []
    if chosen.cuts:
        if maps is None or not len(maps):
            maps = new_maps(problem, chosen.cuts)
            scratch += (maps,)
        scans.append(shared.summary(None if scan.reverse else maps, chosen.cuts - 1, True, waits))
    if chosen.narrow:
        scans.append(shared.launch(NARROW, chosen.narrow, False, waits and not scans))
    if widest(problem) == WIDE and (chosen.narrow < problem.sequences or chosen.shortest >= 0):
        scans.append(shared.launch(WIDE, problem.sequences, False, waits and not scans))
    if maps is not None and chosen.cuts:
        scans.append(compose.plan(problem, carried, maps, chosen.spacing, chosen.longest, scan.reverse, gpu))
        scans.append(shared.launch(schedule.after_cuts(problem, gpu, chosen.cuts), chosen.cuts, True, False))
    return [*launches, *scans[:-1], scans[-1]._replace(scratch=scratch)]


def plan_summary(problem: Problem, scan: Scan, maps: Tensor | None, gpu: Gpu) -> list[Launch]:
    """Fill `scan.final_state` [N, HV, V, K] with each sequence's N, and `maps` with its M."""
    assert scan.final_state is not None
    return [_Pass(problem, scan, gpu, Schedule(0), scan.final_state).summary(maps, problem.sequences, False, True)]


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu, every: bool = False) -> list[Launch]:
    return plan_scan(problem, Scan(problem.v, o, problem.initial_state, final_state), gpu, every)


plans = partial(plan, every=True)
