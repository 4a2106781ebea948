"""Choose how the scan kernel spreads a call over the GPU, and describe its launches."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.device.hopper.chunks import ChunkDescriptor
from deltaflux.device.segments import STEP
from deltaflux.ops.delta_rule.hopper import compose
from deltaflux.ops.delta_rule.hopper.kernel import hopper_chunk_scan
from deltaflux.ops.delta_rule.kernel_arguments import gate_arguments, shared_constants
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime import guard
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch, dense_and_aligned


class Config(NamedTuple):
    scans: int  # Scan roles, of 64 value columns each.
    stages: int  # Chunks of q, k and v in shared memory.
    registers: tuple[int, int]  # Of the second and third warpgroups; the first gets what is left.
    cost: float  # Costs are microseconds on an H100, here for a chunk.
    summary_cost: float


NARROW = Config(scans=1, stages=4, registers=(144, 144), cost=1.72, summary_cost=1.35)
WIDE = Config(scans=2, stages=3, registers=(176, 136), cost=2.92, summary_cost=2.3)
_CUT_COST = 14.0
_COMPOSE_COST = 1.6  # For each cut of a sequence.
_LEAST_PIECES = 5
_LEAST_SPACING = 256
_NEVER = 2**31 - 1


class Schedule(NamedTuple):
    """`device.segments` explains the cuts."""

    config: Config
    cuts: int = 0
    spacing: int = _NEVER
    longest: int = _NEVER


def configs(problem: Problem) -> tuple[Config, ...]:
    """Those that some length or batch size can select; the last summarises. float16 lacks the registers for WIDE."""
    return (NARROW, WIDE) if problem.v.shape[3] > 64 and problem.v.dtype == torch.bfloat16 else (NARROW,)


def slices(columns: int, config: Config) -> int:
    return -(-columns // (64 * config.scans))


def _may_cut(problem: Problem, gpu: Gpu) -> bool:
    """With many heads the pieces are so few that their summaries cost what they save."""
    _, _, heads, values = problem.v.shape
    return gpu.processors >= _LEAST_PIECES * heads * slices(values, configs(problem)[-1])


def _estimate(problem: Problem, config: Config, gpu: Gpu) -> tuple[float, Schedule]:
    """The time if all sequences are equally long, and a schedule with a piece for each SM."""
    batch, tokens, heads, values = problem.v.shape
    total, programs, summary = batch * tokens, heads * slices(values, config), configs(problem)[-1]
    length = total / problem.sequences
    whole = -(-problem.sequences * programs // gpu.processors) * length / 64 * config.cost
    spacing = max(STEP.value * -(-total // (STEP.value * max(gpu.processors // programs, 1))), _LEAST_SPACING)
    cuts = (total - 1) // spacing
    summaries = heads * (cuts * slices(values, summary) + (cuts - 1) * slices(problem.k.shape[3], summary))
    cut = spacing / 64 * (-(-summaries // gpu.processors) * summary.summary_cost + config.cost)
    cut += _CUT_COST + cuts * _COMPOSE_COST
    longest = math.ceil(64 * cut / config.cost)
    # The lengths are on the device. Looking for long sequences costs two launches, so it must be likely to find one.
    if not _may_cut(problem, gpu) or longest >= max(length, tokens / 2) or total > _NEVER // 2:
        return whole, Schedule(config)
    return cut if length > longest else whole, Schedule(config, cuts, spacing, longest)


def choose_schedule(problem: Problem, gpu: Gpu) -> Schedule:
    return min(_estimate(problem, config, gpu) for config in configs(problem))[1]


def most_cuts(problem: Problem, gpu: Gpu) -> int:
    """A bound with no branch on the length, which may be symbolic."""
    batch, tokens, heads, values = problem.v.shape
    pieces = gpu.processors // (heads * slices(values, configs(problem)[-1])) if _may_cut(problem, gpu) else 1
    return torch.sym_min(pieces - 1, batch * tokens // _LEAST_SPACING + 2)  # type: ignore[return-value]


def new_maps(problem: Problem, cuts: int) -> Tensor:
    """Each is stored as its `bfloat16_parts`."""
    keys = problem.k.shape[3]
    return problem.v.new_empty(cuts, problem.v.shape[2], 2, keys, keys, dtype=torch.bfloat16)


class Workspace(NamedTuple):
    """The kernel explains these."""

    carried: Tensor
    maps: Tensor | None
    flags: Tensor | None = None


def _launch(problem: Problem, scan: Scan, schedule: Schedule, workspace: Workspace, summary: bool) -> Launch:
    (_, _, heads, values), keys = problem.v.shape, problem.k.shape[3]
    config, width = configs(problem)[-1] if summary else schedule.config, 64 if keys <= 64 else 128
    o, y, states, final_state = [None if summary else x for x in (scan.o, scan.solved, scan.states, scan.final_state)]
    descriptors = [
        None if x is None else ChunkDescriptor(x, columns)
        for x, columns in ((problem.q, width), (problem.k, width), (scan.v, 64), (o, 64), (y, 64), (states, 64))
    ]
    tensors = (o, y, final_state, dense_and_aligned(scan.initial_state), *workspace)
    parts = slices(values, config) + (0 if workspace.maps is None else slices(keys, config))
    stages = (config.stages, 3 if states is None else 2)  # Saving takes the room of one stage of T and P.
    return Launch(
        hopper_chunk_scan,
        programs=(schedule.cuts + (0 if summary else problem.sequences)) * heads * parts,
        arguments=(*descriptors, *tensors, scan.edges, problem.sequences, *schedule[1:], *gate_arguments(problem)),
        constants=(*shared_constants(problem), config.scans, *stages, config.registers, scan.reverse),
        warps=4,
        dependent=True,
    )


def plan_scan(
    problem: Problem, scan: Scan, schedule: Schedule, maps: Tensor | None = None, flags: Tensor | None = None
) -> list[Launch]:
    """A forward scan that cuts fills `maps`, or its own; a reverse one reads them."""
    (_, _, heads, values), keys = problem.v.shape, problem.k.shape[3]
    carried = problem.v.new_empty(schedule.cuts, heads, values, keys, dtype=torch.float32)
    launches = [] if scan.reverse else guard.plan(problem.cu_seqlens, scan.o, overlap=True)
    scratch: tuple[Tensor, ...] = (carried,)
    if schedule.cuts:
        if maps is None:
            maps = new_maps(problem, schedule.cuts)
            scratch += (maps,)
        launches.append(_launch(problem, scan, schedule, Workspace(carried, None if scan.reverse else maps), True))
    if maps is not None and schedule.cuts > 1:
        launches.append(compose.plan(problem, carried, maps, schedule.spacing, schedule.longest, scan.reverse))
    last = _launch(problem, scan, schedule, Workspace(carried, None, flags), False)
    return [*launches, last._replace(scratch=scratch)]


def schedules(problem: Problem, gpu: Gpu, every: bool) -> list[Schedule]:
    """The call's own. With `every`, stand-ins for all that any length could choose, which are only for compiling."""
    if every:
        return [Schedule(config, cuts=2 if _may_cut(problem, gpu) else 0) for config in configs(problem)]
    return [choose_schedule(problem, gpu)]


def plan(problem: Problem, o: Tensor, final_state: Tensor | None, gpu: Gpu, every: bool = False) -> list[Launch]:
    scan = Scan(problem.v, o, problem.initial_state, final_state)
    return [launch for schedule in schedules(problem, gpu, every) for launch in plan_scan(problem, scan, schedule)]


plans = partial(plan, every=True)
