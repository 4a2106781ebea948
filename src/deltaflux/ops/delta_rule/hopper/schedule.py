"""Choose how the scan spreads a call over the GPU. The lengths are on the device, so the host sets only limits on them.

Each sequence runs in the cheapest way that lets it end with the batch: wide, or else narrow, or else cut.
"""

import math
from typing import NamedTuple

import torch

from deltaflux.device.segments import STEP
from deltaflux.ops.delta_rule.hopper.config import NARROW, Config, summarising, widest
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime.devices import Gpu

# Costs are microseconds on an H100.
_START_COST = 7.0  # Of a program.
_CUT_COST = 4.0
_LONG = 250.0  # From this time on, a few idle launches cost 2% at most.
_COMPOSE_COST = 1.5  # For each cut of a sequence.
_SORT_COST = 4.0
_GRADIENT_COST = 7.0  # The gradient kernel's, for a chunk of 128 value columns.
_LEAST_SPACING = STEP.value + 1
NEVER = 2**31 - 1


class Schedule(NamedTuple):
    """Of the `narrow` longest sequences, those of over `shortest` tokens run narrow. The others run wide."""

    narrow: int
    shortest: int = -1
    ordered: bool = False  # Whether a kernel sorts the sequences by length. Otherwise they count as sorted.
    # `device.segments` explains the cuts.
    cuts: int = 0
    spacing: int = NEVER
    longest: int = NEVER


def _summary_programs(problem: Problem) -> int:
    """For one piece."""
    config = summarising(problem)
    return problem.v.shape[2] * (config.slices(problem.v.shape[3]) + config.slices(problem.k.shape[3]))


def _room(problem: Problem, gpu: Gpu, config: Config) -> int:
    """The sequences, or pieces, that fit in one wave."""
    return gpu.processors // (problem.v.shape[2] * config.slices(problem.v.shape[3]))


def cut_limit(problem: Problem, gpu: Gpu) -> int:
    """As many as let narrow pieces, and their summaries, run in one wave. One cut alone gains nothing."""
    cuts = min(_room(problem, gpu, NARROW), gpu.processors // _summary_programs(problem))
    return cuts if cuts > 1 and not problem.batch_invariant else 0


def after_cuts(problem: Problem, gpu: Gpu, cuts: int) -> Config:
    """For the pieces that start at a cut."""
    return NARROW if cuts <= _room(problem, gpu, NARROW) else widest(problem)


def _work(problem: Problem, reverse: bool) -> float:
    """The time on one SM for a chunk of every head. The gradient kernel takes the SMs that the reverse scan leaves."""
    (_, _, heads, values), config = problem.v.shape, widest(problem)
    return heads * (config.slices(values) * config.cost + (values / 128 * _GRADIENT_COST if reverse else 0.0))


def _reverse_cut_limit(problem: Problem, gpu: Gpu) -> int:
    """It cuts where the forward scan did, whose maps it needs, and only if the gradient kernel cannot fill the GPU."""
    return cut_limit(problem, gpu) if _work(problem, True) < gpu.processors * NARROW.cost else 0


def most_cuts(problem: Problem, gpu: Gpu) -> int:
    """A bound on the maps that training keeps, with no branch on the length, which may be symbolic."""
    tokens = problem.v.shape[0] * problem.v.shape[1]
    return torch.sym_min(_reverse_cut_limit(problem, gpu), tokens // _LEAST_SPACING + 2)


def _time(tokens: float, cost: float) -> float:
    return math.ceil(tokens / 64) * cost + _START_COST


def _share_out(problem: Problem, gpu: Gpu) -> int:
    """How many sequences should run narrow, if all are equally long and whole."""
    (batch, tokens, heads, values), count, config = problem.v.shape, problem.sequences, widest(problem)
    times = [_time(batch * tokens / count, x.cost) for x in (NARROW, config)]
    narrow, wide = (heads * x.slices(values) / gpu.processors for x in (NARROW, config))  # Waves for a sequence.
    rest = count - math.floor((math.ceil(count * wide) - 1) / wide)  # Those that do not fit the full waves.
    choices = [count] if config == NARROW else [count, rest, 0]
    return min(
        choices,
        key=lambda n: (
            math.ceil(n * narrow) * times[0] + math.ceil((count - n) * wide) * times[1] + (0 < n < count) * _SORT_COST
        ),
    )


def _cut(problem: Problem, gpu: Gpu, most: int) -> tuple[float, int]:
    """The time with up to this many cuts, and their spacing."""
    total = problem.v.shape[0] * problem.v.shape[1]
    steps = -(-total // STEP.value)
    # Beyond the square root, a further cut takes longer to compose than it saves.
    size = -(-steps // (max(min(most, math.isqrt(4 * steps * problem.sequences)), 2) + 1))
    cuts, piece = max(-(-steps // size) - 1, 2), size * STEP.value
    waves = -(-cuts * _summary_programs(problem) // gpu.processors)
    time = waves * _time(piece, summarising(problem).cost) + _time(piece, after_cuts(problem, gpu, cuts).cost)
    time += _CUT_COST + (cuts - 1) * _COMPOSE_COST / problem.sequences
    return time, max(total // (cuts + 1) + 1, _LEAST_SPACING)


def _allowed_cuts(problem: Problem, scan: Scan, gpu: Gpu) -> int:
    kept = 0 if scan.states is None else _reverse_cut_limit(problem, gpu)
    if kept or scan.reverse or not cut_limit(problem, gpu):
        return kept
    return _room(problem, gpu, widest(problem))


def choose_schedule(problem: Problem, scan: Scan, gpu: Gpu) -> Schedule:
    (batch, tokens, heads, _), count, config = problem.v.shape, problem.sequences, widest(problem)
    packed, total, room = problem.cu_seqlens is not None, batch * tokens, _room(problem, gpu, NARROW)
    balanced = (total / 64 * _work(problem, scan.reverse) + count * heads * _START_COST) / gpu.processors
    narrow = _share_out(problem, gpu)
    schedule = Schedule(narrow)
    # Looking for long sequences costs launches, which a crowd of short sequences does not repay.
    crowded = count * heads >= 2 * gpu.processors
    ragged = packed and count > 1 and (not crowded or total / 64 * _work(problem, False) > _LONG * gpu.processors)
    if ragged and count > room and _time(tokens / 2, config.cost) > max(balanced, 8 * _SORT_COST):
        shortest = int(64 * balanced * (0.5 if scan.reverse else 1.1) / config.cost)
        shortest = min(shortest, total // count - 1) if narrow else shortest
        schedule = Schedule(count, ordered=True) if narrow == count else Schedule(room, shortest, True)

    limit = min(_allowed_cuts(problem, scan, gpu), total // _LEAST_SPACING)
    if limit > 1 and total < NEVER // 2:
        time, spacing = min(_cut(problem, gpu, cuts) for cuts in {limit, min(limit, cut_limit(problem, gpu))})
        longest = max(math.ceil(64 * (time - _START_COST) / NARROW.cost), 2 * spacing - 1)
        worth = longest < total / count or (ragged and (longest < tokens / 2.5 or time > 2 * _LONG))
        if worth and longest < tokens:
            return schedule._replace(ordered=packed, cuts=total // spacing, spacing=spacing, longest=longest)
    return schedule


def schedule_for(problem: Problem, scan: Scan, gpu: Gpu, every: bool) -> Schedule:
    """The call's own. With `every`, a stand-in that launches all that any length could, which is only for compiling."""
    if every:
        return Schedule(1, 0, problem.cu_seqlens is not None, min(_allowed_cuts(problem, scan, gpu), 2))
    return choose_schedule(problem, scan, gpu)
