"""Choose how the scan spreads a call over the GPU. The lengths are on the device, so the host sets only limits on them.

Each sequence runs in the cheapest way that lets it end with the batch: wide, or else narrow, or else cut.
"""

import math
from typing import NamedTuple

import torch

from deltaflux.device.segments import STEP
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu


class Config(NamedTuple):
    scans: int  # Scan roles, of 64 value columns each.
    tiles: int  # Tile roles, which take the chunks in turn.
    registers: tuple[int, ...]  # Of those roles but the first, which gets what is left.
    depths: tuple[int, int, int]  # As `allocate_buffers` takes them.
    saving_depths: tuple[int, int, int]  # In training, which needs room for what it saves.
    cost: float  # Costs are microseconds on an H100, here for a chunk.


NARROW = Config(1, 2, (136, 136), (4, 4, 3), (4, 4, 2), cost=1.5)
WIDE = Config(2, 1, (176, 128), (4, 3, 2), (3, 3, 2), cost=2.35)
WIDE_SUMMARY = Config(2, 2, (144, 80, 80), (6, 4, 4), (6, 4, 4), cost=1.6)
_START_COST = 7.0  # Of a program.
_CUT_COST = 12.0
_COMPOSE_COST = 1.5  # For each cut of a sequence.
_SORT_COST = 4.0
_GRADIENT_COST = 7.0  # The gradient kernel's, for a chunk. It takes the SMs that the reverse scan leaves.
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


def widest(problem: Problem) -> Config:
    """float16 lacks the registers for WIDE."""
    return WIDE if problem.v.shape[3] > 64 and problem.v.dtype == torch.bfloat16 else NARROW


def summarising(problem: Problem) -> Config:
    """For the summaries of a forward scan."""
    return WIDE_SUMMARY if widest(problem) == WIDE else NARROW


def slices(columns: int, config: Config) -> int:
    return -(-columns // (64 * config.scans))


def cut_limit(problem: Problem, gpu: Gpu) -> int:
    """As many as let the pieces, and then their summaries, run at once. One cut alone gains nothing."""
    (_, _, heads, values), config = problem.v.shape, summarising(problem)
    programs = max(slices(values, NARROW), slices(values, config) + slices(problem.k.shape[3], config))
    cuts = gpu.processors // (heads * programs)
    return cuts if cuts > 1 and not problem.batch_invariant else 0


def most_cuts(problem: Problem, gpu: Gpu) -> int:
    """A bound with no branch on the length, which may be symbolic."""
    tokens = problem.v.shape[0] * problem.v.shape[1]
    return torch.sym_min(cut_limit(problem, gpu), tokens // _LEAST_SPACING + 2)  # type: ignore[return-value]


def _time(tokens: float, cost: float) -> float:
    return math.ceil(tokens / 64) * cost + _START_COST


def _share_out(problem: Problem, gpu: Gpu) -> tuple[float, int]:
    """The time if all sequences are equally long and whole, and how many of them should run narrow."""
    (batch, tokens, heads, values), count, config = problem.v.shape, problem.sequences, widest(problem)
    times = [_time(batch * tokens / count, x.cost) for x in (NARROW, config)]
    narrow, wide = (heads * slices(values, x) / gpu.processors for x in (NARROW, config))  # Waves for a sequence.
    rest = count - math.floor((math.ceil(count * wide) - 1) / wide)  # Those that do not fit the full waves.
    choices = [count] if config == NARROW else [count, rest, 0]
    return min((math.ceil(n * narrow) * times[0] + math.ceil((count - n) * wide) * times[1], n) for n in choices)


def _cut(problem: Problem, cuts: int) -> tuple[float, int]:
    """The time with this many cuts, and their spacing."""
    total = problem.v.shape[0] * problem.v.shape[1]
    piece = STEP.value * -(-total // (STEP.value * (cuts + 1)))
    time = _time(piece, NARROW.cost + summarising(problem).cost) + _CUT_COST
    return time + (cuts - 1) * _COMPOSE_COST / problem.sequences, max(total // (cuts + 1) + 1, _LEAST_SPACING)


def choose_schedule(problem: Problem, gpu: Gpu, reverse: bool) -> Schedule:
    """The reverse scan cuts where the forward one did, or not at all."""
    (batch, tokens, heads, values), count, config = problem.v.shape, problem.sequences, widest(problem)
    ragged, total = problem.cu_seqlens is not None and count > 1, batch * tokens
    whole, narrow = _share_out(problem, gpu)
    room = gpu.processors // (heads * slices(values, NARROW))
    cost = slices(values, config) * config.cost + reverse * -(-values // 64) * _GRADIENT_COST / 2
    balanced = heads * (total / 64 * cost + count * _START_COST) / gpu.processors  # With the work spread evenly.
    if reverse and config == WIDE and _time(total / count, WIDE.cost) < 0.8 * balanced:
        narrow = 0
    schedule = Schedule(narrow)
    # Sorting, and looking for long sequences, cost launches. One that held half of the tokens must repay them.
    if ragged and count > room and _time(tokens / 2, config.cost) > max(balanced, 8 * _SORT_COST):
        shortest = int(64 * balanced * (0.8 if reverse else 1.1) / config.cost)
        schedule = Schedule(narrow, ordered=True) if narrow else Schedule(room, shortest, True)

    limit = min(cut_limit(problem, gpu), total // _LEAST_SPACING) if total < NEVER // 2 else 0
    if limit > 1:
        time, spacing = min(_cut(problem, cuts) for cuts in range(2, limit + 1))
        longest = max(math.ceil(64 * (time - _START_COST) / NARROW.cost), 2 * spacing - 1)
        worth = longest < total / count or (ragged and (longest < tokens / 2 or time > 40 * _CUT_COST))
        if worth and not (reverse and _time(tokens, NARROW.cost) < balanced):
            return schedule._replace(cuts=total // spacing, spacing=spacing, longest=longest)
    return schedule


def schedule_for(problem: Problem, gpu: Gpu, reverse: bool, every: bool) -> Schedule:
    """The call's own. With `every`, a stand-in that launches all that any length could, which is only for compiling."""
    if every:
        return Schedule(1, 0, problem.cu_seqlens is not None, min(cut_limit(problem, gpu), 2))
    return choose_schedule(problem, gpu, reverse)
