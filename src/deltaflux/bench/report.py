"""Measurements as tables, JSON and a plot."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from deltaflux.bench.runner import OURS, Measurement

_Problems = dict[str, dict[str, Measurement]]


def _by_problem(rows: Sequence[Measurement]) -> tuple[_Problems, list[str]]:
    problems: _Problems = {}
    for row in rows:
        problems.setdefault(f"{row.shape} {row.gates}", {})[row.library] = row
    return problems, list(dict.fromkeys(row.library for row in rows))


def _time(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:,.{0 if microseconds >= 100 else 1}f}"


def tables(rows: Sequence[Measurement]) -> list[Table]:
    """Device time with the lead over the fastest peer, eager time, and error. A table with no values is left out."""
    problems, libraries = _by_problem(rows)
    peers = [name for name in libraries if not name.startswith(OURS)]
    device = Table("Problem", *libraries, *(["Lead"] if peers else []), title="Device time, µs")
    eager = Table("Problem", *libraries, title="Eager time, µs")
    error = Table("Problem", *libraries, title="Worst head's error against float64")
    for problem, row in problems.items():
        ours = row[libraries[0]].device_us
        best = min((time for name in peers if (time := row[name].device_us)), default=None)
        lead = [f"{best / ours:.2f}x" if best and ours else "-"] if peers else []
        device.add_row(problem, *(_time(row[name].device_us) for name in libraries), *lead)
        eager.add_row(problem, *(_time(row[name].eager_us) for name in libraries))
        error.add_row(problem, *("-" if row[name].error is None else f"{row[name].error:.1e}" for name in libraries))
    return [device, eager, error] if any(row.device_us for row in rows) else [eager, error]


def write_json(path: Path, environment: dict[str, str], rows: Sequence[Measurement]) -> None:
    document = {"environment": environment, "measurements": [dataclasses.asdict(row) for row in rows]}
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def write_plot(path: Path, title: str, rows: Sequence[Measurement]) -> None:
    """A mark for each library on each problem, on a logarithmic time axis."""
    from matplotlib.figure import Figure

    problems, libraries = _by_problem(rows)
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(problems)), layout="constrained")
    axes = figure.subplots()
    for name in libraries:
        times = [row[name].time or float("nan") for row in problems.values()]
        axes.plot(times, list(problems), "o" if name.startswith(OURS) else "x", label=name)
    axes.set(xscale="log", xlabel="Time of a call, µs (less is better)", title=title)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(libraries))
    figure.savefig(path, dpi=120)
