"""Prefill on seeded shapes that no kernel was tuned on."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from deltaflux.bench.accuracy import result_error
from deltaflux.bench.inputs import Shape, exact_result, make_inputs
from deltaflux.bench.job import Inputs, Problems
from deltaflux.bench.jobs import delta_rule

HEADS = ((2, 2), (2, 8), (4, 12), (8, 16), (16, 32), (16, 64))
"""Qwen3.5's, whole or split by tensor parallelism. Peers compile for each."""
_POINTS = 10  # For each of them.
_TOKENS, _SEQUENCES = (64, 262_144), 512
_MOST_ROWS = 2**22
"""Tokens times value heads: 1 GiB of values."""
_WEIGHTS: dict[str, Callable[[float], float]] = {
    "equal": lambda u: 1.0,
    "ragged": lambda u: u,
    "skewed": lambda u: (1 - u) ** -2,  # Pareto's law, where the longest sequence has most of the tokens.
}
_MARKERS = {"single": "o", "equal": "s", "ragged": "^", "skewed": "v"}


class Point(NamedTuple):
    shape: Shape
    lengths: str  # A key of _MARKERS.
    gates: str

    def __str__(self) -> str:
        key_heads, heads, lengths, *_ = self.shape
        return f"{key_heads}/{heads} {sum(lengths)} in {len(lengths)} {self.lengths} {self.gates}"


def _split(tokens: int, weights: list[float]) -> tuple[int, ...]:
    """Lengths of at least 1, in proportion to the weights to within a token."""
    spare, sums = tokens - len(weights), [0.0, *accumulate(weights)]
    return tuple(1 + end - start for start, end in pairwise(round(spare * x / sums[-1]) for x in sums))


def points() -> Iterator[Point]:
    """Tokens and sequences are log-uniform in bands, paired at random, and reach both ends of their ranges."""
    uniform = random.Random(0).random  # The one method whose values Python keeps from release to release.
    for number, (key_heads, heads) in enumerate(HEADS):
        least, most = _TOKENS[0], min(_TOKENS[1], _MOST_ROWS // heads)
        for band, other in enumerate(sorted(range(_POINTS), key=lambda _: uniform())):
            place = {0: 0, _POINTS - 1: 1}.get(band, (band + uniform()) / _POINTS)
            tokens = round(least * (most / least) ** place)
            # A fifth of the points have one sequence, and a tenth have the most.
            place = min(1, max(0, (other + uniform() - 2) / (_POINTS - 3)))
            sequences = math.ceil(min(_SEQUENCES, tokens // 4) ** place)
            kind = [*_WEIGHTS][(number + band) % len(_WEIGHTS)]
            lengths = _split(tokens, [_WEIGHTS[kind](uniform()) for _ in range(sequences)])
            gates = "slow" if uniform() < 0.5 else "mixed"
            yield Point(Shape(key_heads, heads, lengths), kind if sequences > 1 else "single", gates)


def _problems(gpu: bool) -> Problems:
    """No peer of this job runs on a CPU."""
    return {str(point): partial(make_inputs, point.shape, point.gates) for point in points() if gpu}


def _checker(inputs: Inputs) -> Callable[[Any], float]:
    """On the first and the last value head, which forget the slowest and the fastest."""
    shape, ends = inputs["v"].shape, [0, -1]
    kept = {name: inputs[name][:, :, ends] for name in ("q", "k", "v", "g", "beta")}
    exact = exact_result(inputs | kept | {"initial_state": inputs["initial_state"][:, ends]})
    return lambda result: result_error((result[0].view(shape)[:, :, ends], result[1][:, ends]), exact)


def plot(axes: Any, leads: Mapping[str, float]) -> None:
    """The lead against the tokens, with a colour for each head count and a marker for each kind of lengths."""
    colours = {heads: f"C{number}" for number, heads in enumerate(HEADS)}
    for point in (point for point in points() if str(point) in leads):
        style = {"color": colours[point.shape[:2]], "marker": _MARKERS[point.lengths]}
        axes.plot(sum(point.shape.lengths), leads[str(point)], **style)
    for (key_heads, heads), colour in colours.items():
        axes.fill([], [], color=colour, label=f"{key_heads}/{heads} heads")
    for kind, marker in _MARKERS.items():
        axes.plot([], [], marker, color="grey", label="one sequence" if kind == "single" else f"{kind} lengths")
    axes.axhline(1, color="black", linewidth=1)
    axes.set(xscale="log", yscale="log", xlabel="Tokens in all", ylabel="Fastest peer's time over ours")
    ticks = [x for x in (0.5, 0.7, 1, 1.5, 2, 3, 5, 10, 20) if axes.get_ylim()[0] <= x <= axes.get_ylim()[1]]
    axes.set_yticks(ticks, [f"{x:g}x" for x in ticks])
    axes.set_yticks([], minor=True)


JOBS = {"prefill-sweep": delta_rule.JOBS["prefill"]._replace(problems=_problems, checker=_checker, plot=plot)}
