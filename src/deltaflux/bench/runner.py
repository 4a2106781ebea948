"""Check each library's result on each problem, then time it."""

import importlib
import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import deltaflux
from deltaflux.bench import prefill, timing
from deltaflux.bench.accuracy import TOLERANCE, result_error

OURS = "deltaflux"


@dataclass
class Measurement:
    """One library on one problem. A library that failed, or one of ours that was inaccurate, has no times."""

    job: str
    shape: str
    gates: str
    dtype: str
    library: str
    error: float | None = None
    device_us: float | None = None
    eager_us: float | None = None
    scratch_bytes: int | None = None
    failure: str | None = None

    @property
    def time(self) -> float | None:
        return self.device_us or self.eager_us


def installed_peers(device: torch.device) -> list[str]:
    return [name for name in prefill.PEERS if device.type == "cuda" and importlib.util.find_spec(name)]


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)" if device.type == "cpu" else str(device)


def environment(device: torch.device, peers: Sequence[str] = ()) -> dict[str, str]:
    """The hardware and the versions that a measurement depends on."""
    modules = [name for name in ("torch", "triton", *peers) if importlib.util.find_spec(name)]
    versions = {name: str(importlib.import_module(name).__version__) for name in modules}
    return {"device": device_name(device), OURS: deltaflux.__version__, **versions}


def _measure(row: Measurement, call: Callable[[], prefill.Result], exact: prefill.Result, tolerance: float) -> None:
    row.error = result_error(call(), exact)
    if row.library.startswith(OURS) and not row.error <= tolerance:
        row.failure = f"error {row.error:.1e} is above {tolerance:.0e}"
        return
    if exact[0].is_cuda:
        row.scratch_bytes = timing.scratch_bytes(call)
        row.device_us = timing.device_time(call)
    row.eager_us = timing.eager_time(call, exact[0].device)


def measure_prefill(
    shape: prefill.Shape,
    gates: str,
    dtype: torch.dtype,
    device: torch.device,
    backends: Sequence[str | None],
    peers: Sequence[str],
) -> Iterator[Measurement]:
    inputs = prefill.make_inputs(shape, gates, dtype, device)
    exact = prefill.exact_result(inputs)
    new_row = partial(Measurement, "prefill", str(shape), gates, str(dtype).removeprefix("torch."))
    for backend in backends:
        row = new_row(OURS if backend is None else f"{OURS}:{backend}")
        _measure(row, partial(deltaflux.chunk_gated_delta_rule, **inputs, backend=backend), exact, TOLERANCE[dtype])
        yield row
    for peer in peers:
        row = new_row(peer)
        try:
            _measure(row, prefill.PEERS[peer](inputs), exact, TOLERANCE[dtype])
        except Exception as error:  # A peer's fault is a result, and must not end the run.
            row.failure = f"{type(error).__name__}: {error}"
        yield row
