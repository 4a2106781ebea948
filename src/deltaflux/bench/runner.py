"""Check each library's result on each problem, then time it."""

import importlib
import importlib.util
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import deltaflux
from deltaflux.bench import timing
from deltaflux.bench.job import Inputs
from deltaflux.bench.jobs import JOBS
from deltaflux.bench.peers import PACKAGES

OURS = "deltaflux"
_PEER_TOLERANCE = 0.1  # A peer may be approximate, but must compute the same function.


@dataclass
class Measurement:
    """One library on one problem. One that failed or was inaccurate has no times."""

    job: str
    problem: str
    dtype: str
    library: str
    error: float | None = None
    device_us: float | None = None
    eager_us: float | None = None
    peak_bytes: int | None = None  # With the results.
    scratch_bytes: int | None = None  # Without them.
    failure: str | None = None

    @property
    def time(self) -> float | None:
        return self.device_us or self.eager_us


def installed_peers(device: torch.device) -> list[str]:
    return [name for name, kind in PACKAGES.items() if device.type == kind and importlib.util.find_spec(name)]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


def environment(device: torch.device, peers: Sequence[str] = ()) -> dict[str, str]:
    """The hardware and the versions that a measurement depends on."""
    modules = [name for name in ("torch", "triton", *peers) if importlib.util.find_spec(name)]
    versions = {name: str(importlib.import_module(name).__version__) for name in modules}
    return {"device": device_name(device), OURS: deltaflux.__version__, **versions}


def _measure(
    row: Measurement,
    inputs: Inputs,
    shared_check: Callable[[Any], float] | None,
    bind: Callable[[Inputs], timing.Call],
    tolerance: float,
) -> None:
    error_of, call = shared_check or JOBS[row.job].checker(inputs), bind(inputs)
    row.error = error_of(call())
    if not row.error <= tolerance:
        row.failure = f"error {row.error:.1e} is above {tolerance:.0e}"
        return
    device = next(iter(inputs.values())).device
    if device.type == "cuda":
        row.peak_bytes, row.scratch_bytes = timing.memory(call)
        row.device_us = timing.device_time(call)
    row.eager_us = timing.eager_time(call, device)


def _bind_ours(job: str, variant: str, inputs: Inputs) -> timing.Call:
    function = JOBS[job].function
    if variant == "compiled":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True)
    return JOBS[job].bind(function if variant in ("auto", "compiled") else partial(function, backend=variant), inputs)


def measure(
    job: str, problem: str, dtype: torch.dtype, device: torch.device, variants: Sequence[str], peers: Sequence[str]
) -> Iterator[Measurement]:
    """A variant of ours is a back end, "auto" or "compiled". Each library gets its own copy of the same inputs."""
    make_inputs = partial(JOBS[job].problems(device.type == "cuda")[problem], dtype, device)
    new_row = partial(Measurement, job, problem, str(dtype).removeprefix("torch."))
    check = JOBS[job].checker(make_inputs()) if JOBS[job].shares_check else None
    for variant in variants:
        row = new_row(OURS if variant == "auto" else f"{OURS}:{variant}")
        try:
            _measure(row, make_inputs(), check, partial(_bind_ours, job, variant), JOBS[job].tolerance[dtype])
        except ValueError as refusal:
            row.failure = str(refusal)
        yield row
    for peer in (name for name in JOBS[job].peers if name in peers or name not in PACKAGES):
        row = new_row(peer)
        try:
            _measure(row, make_inputs(), check, JOBS[job].peers[peer], _PEER_TOLERANCE)
        except Exception as error:  # A peer's fault is a result, and must not end the run.
            row.failure = f"{type(error).__name__}: {error}"
        yield row
