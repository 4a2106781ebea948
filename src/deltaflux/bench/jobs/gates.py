"""The job of the gates."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import deltaflux
from deltaflux.bench import peers
from deltaflux.bench.accuracy import relative_error
from deltaflux.bench.job import Inputs, Job, Problems


def _gate_inputs(rows: int, heads: int, dtype: torch.dtype, device: torch.device) -> Inputs:
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    a, b = (random(1, rows, heads).to(dtype) for _ in "ab")
    return {"a": a, "b": b, "A_log": random(heads), "dt_bias": random(heads)}


def _gate_problems(gpu: bool) -> Problems:
    sizes = ((1, 32), (8192, 32), (2**21, 32), (2**21, 30), (2**21, 48)) if gpu else ((8192, 32),)
    return {f"{rows}x{heads}": partial(_gate_inputs, rows, heads) for rows, heads in sizes}


def _gate_checker(inputs: Inputs) -> Callable[[Any], float]:
    exact = deltaflux.reference.gated_delta_gates(**inputs)
    return lambda result: relative_error(torch.cat(result, -1), torch.cat(exact, -1), head_axis=2)


JOBS = {"gates": Job(deltaflux.gated_delta_gates, _gate_problems, {"fla": peers.fla_gates}, _gate_checker)}
