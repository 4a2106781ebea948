"""Measurements as tables, JSON and a plot."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rich.table import Table

from deltaflux.bench.jobs import JOBS
from deltaflux.bench.runner import OURS, Measurement

_Problems = dict[str, dict[str, Measurement]]


def _by_problem(rows: Sequence[Measurement]) -> tuple[_Problems, list[str]]:
    problems: _Problems = {}
    for row in rows:
        problems.setdefault(row.problem, {})[row.library] = row
    return problems, list(dict.fromkeys(row.library for row in rows))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 100 else 1}f}"


def _lead(row: dict[str, Measurement], field: str) -> float | None:
    """The fastest peer's time over that of the first library, which is ours."""
    times = {name: getattr(measurement, field) for name, measurement in row.items()}
    best = min((time for name, time in times.items() if time and not name.startswith(OURS)), default=None)
    ours = next(iter(times.values()))
    return float(best / ours) if best and ours else None


def tables(rows: Sequence[Measurement]) -> list[Table]:
    """One job's device times with the lead over the fastest peer, if there are any, and its other figures."""
    problems, libraries = _by_problem(rows)
    job = f"{rows[0].job}, {rows[0].dtype}"
    peers = [name for name in libraries if not name.startswith(OURS)]
    device = Table("Problem", *libraries, *(["Lead"] if peers else []), title=f"{job}: device time, µs")
    eager = Table("Problem", *libraries, *(["Lead"] if peers else []), title=f"{job}: eager time, µs")
    error = Table("Problem", *libraries, title=f"{job}: worst head's error")
    memory = Table("Problem", *libraries, title=f"{job}: peak memory, MiB")
    for problem, row in problems.items():
        for table, field in ((device, "device_us"), (eager, "eager_us")):
            times, lead = [_number(getattr(row[name], field)) for name in libraries], _lead(row, field)
            table.add_row(problem, *times, *([f"{lead:.2f}x" if lead else "-"] if peers else []))
        memory.add_row(problem, *(_number((row[name].peak_bytes or 0) / 2**20 or None) for name in libraries))
        error.add_row(problem, *("-" if row[name].error is None else f"{row[name].error:.1e}" for name in libraries))
    return [device, eager, memory, error] if any(row.device_us for row in rows) else [eager, error]


def write_json(path: Path, environment: dict[str, str], rows: Sequence[Measurement]) -> None:
    document = {"environment": environment, "measurements": [dataclasses.asdict(row) for row in rows]}
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")


def _plot_times(axes: Any, rows: Sequence[Measurement], colours: dict[str, str]) -> None:
    """A mark for each library on each problem, on a logarithmic time axis."""
    problems, libraries = _by_problem(rows)
    for name in libraries:
        times = [row[name].time or float("nan") for row in problems.values()]
        axes.plot(times, list(problems), "o" if name.startswith(OURS) else "x", color=colours[name], label=name)
    axes.set(xscale="log", xlabel="Time of a call, µs (less is better)")
    axes.invert_yaxis()


def _own_plot(rows: Sequence[Measurement]) -> Callable[[Any], None] | None:
    """The job's plot of its leads, if it has one and a peer was timed."""
    plot, problems = JOBS[rows[0].job].plot, _by_problem(rows)[0]
    leads = {problem: lead for problem, row in problems.items() if (lead := _lead(row, "time"))}
    return (lambda axes: plot(axes, leads)) if plot and leads else None


def write_plot(path: Path, title: str, jobs: Sequence[Sequence[Measurement]]) -> None:
    """A panel for each job."""
    from matplotlib.figure import Figure

    heights = [4.5 if _own_plot(rows) else 1.2 + 0.25 * len(_by_problem(rows)[0]) for rows in jobs]
    figure = Figure(figsize=(9, 0.5 + sum(heights)), layout="constrained")
    colours = {name: f"C{n}" for n, name in enumerate(dict.fromkeys(row.library for rows in jobs for row in rows))}
    for axes, rows in zip(figure.subplots(len(jobs), squeeze=False, height_ratios=heights)[:, 0], jobs, strict=True):
        (_own_plot(rows) or partial(_plot_times, rows=rows, colours=colours))(axes)
        axes.set_title(f"{rows[0].job} on {title}")
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=120)
