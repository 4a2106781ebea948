"""Choose how the scan spreads a call over the GPU. The lengths are on the device, so the host sets only limits on them.

Each sequence runs in the cheapest way that lets it end with the batch: wide, or else narrow, or else cut.
"""

import math
from typing import NamedTuple

import torch

from deltaflux.device.segments import STEP
from deltaflux.ops.delta_rule.hopper.walk import MOST_TURNS
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime.devices import Gpu


class Config(NamedTuple):
    scans: int  # Scan roles, of 64 value columns each.
    tiles: int  # Tile roles, which take the chunks in turn.
    registers: tuple[int, ...]  # Of those roles but the first, which gets what is left.
    depths: tuple[int, int, int]  # As `allocate_buffers` takes them.
    saving_depths: tuple[int, int, int]  # In training, which needs room for what it saves.
    cost: float  # Costs are microseconds on an H100, here for a chunk.


NARROW = Config(1, 2, (136, 136), (4, 3, 4), (4, 3, 3), cost=1.5)
WIDE = Config(2, 1, (176, 128), (4, 3, 2), (3, 3, 2), cost=2.35)
WIDE_SUMMARY = Config(2, 2, (144, 80, 80), (4, 4, 4), (4, 4, 4), cost=1.55)
_START_COST = 7.0  # Of a program.
_TURN_COST = 3.5  # Of each later head that it takes.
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
    # Beyond the first `singles` sequences, a program of the widest configuration takes this many heads in turn.
    singles: int = 0
    turns: int = 1


def widest(problem: Problem) -> Config:
    """float16 lacks the registers for WIDE."""
    return WIDE if problem.v.shape[3] > 64 and problem.v.dtype == torch.bfloat16 else NARROW


def summarising(problem: Problem) -> Config:
    """For the summaries of a forward scan."""
    return WIDE_SUMMARY if widest(problem) == WIDE else NARROW


def slices(columns: int, config: Config) -> int:
    return -(-columns // (64 * config.scans))


def _summary_programs(problem: Problem) -> int:
    """For one piece."""
    config = summarising(problem)
    return problem.v.shape[2] * (slices(problem.v.shape[3], config) + slices(problem.k.shape[3], config))


def _room(problem: Problem, gpu: Gpu, config: Config) -> int:
    """The sequences, or pieces, that fit in one wave."""
    return gpu.processors // (problem.v.shape[2] * slices(problem.v.shape[3], config))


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
    return heads * (slices(values, config) * config.cost + reverse * values / 128 * _GRADIENT_COST)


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
    narrow, wide = (heads * slices(values, x) / gpu.processors for x in (NARROW, config))  # Waves for a sequence.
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


def _with_turns(schedule: Schedule, problem: Problem, gpu: Gpu, balanced: float) -> Schedule:
    """As many turns as save time if the sequences are equally long, for those that cannot then outlast the batch."""
    (batch, tokens, heads, values), count, config = problem.v.shape, problem.sequences, widest(problem)
    programs, ragged = heads * slices(values, config), problem.cu_seqlens is not None
    time = _time(batch * tokens / count, config.cost)

    def estimate(turns: int) -> tuple[float, int, int]:
        # In order, sequence n has at most 1 / (n + 1) of the tokens.
        singles = min(int(turns * _time(tokens, config.cost) / balanced), count) if ragged and turns > 1 else 0
        each = _START_COST + turns * max(time - _START_COST, 0) + (turns - 1) * _TURN_COST
        waves = math.ceil(programs * (count - singles) / turns / gpu.processors)
        first = programs * singles / gpu.processors * time + (singles > 0 and not schedule.ordered) * _SORT_COST
        return first + waves * each, turns, singles

    _, turns, singles = min(estimate(turns) for turns in range(1, MOST_TURNS.value + 1) if heads % turns == 0)
    if 2 * singles >= count or count * programs < 2 * gpu.processors:
        return schedule
    return schedule._replace(ordered=schedule.ordered or singles > 0, singles=singles, turns=turns)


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

    if scan.states is None:
        schedule = _with_turns(schedule, problem, gpu, balanced)

    limit = min(_allowed_cuts(problem, scan, gpu), total // _LEAST_SPACING)
    if limit > 1 and total < NEVER // 2:
        time, spacing = min(_cut(problem, gpu, cuts) for cuts in {limit, min(limit, cut_limit(problem, gpu))})
        longest = max(math.ceil(64 * (time - _START_COST) / NARROW.cost), 2 * spacing - 1)
        worth = longest < total / count or (ragged and (longest < tokens / 2.5 or time > 2 * _LONG))
        if worth and longest < tokens:
            return schedule._replace(ordered=packed, cuts=total // spacing, spacing=spacing, longest=longest)
    return schedule


def schedules(problem: Problem, scan: Scan, gpu: Gpu, every: bool) -> list[Schedule]:
    """The call's own. With `every`, stand-ins that launch all that any length could, which are only for compiling."""
    if not every:
        return [choose_schedule(problem, scan, gpu)]
    plain = Schedule(1, 0, problem.cu_seqlens is not None, min(_allowed_cuts(problem, scan, gpu), 2))
    return [plain] if scan.states is not None else [plain, Schedule(widest(problem) == NARROW, turns=2)]
