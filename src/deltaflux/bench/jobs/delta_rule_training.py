"""The job of a training step of the gated delta rule."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux import chunk_gated_delta_rule
from deltaflux.bench import peers
from deltaflux.bench.accuracy import GRADIENT_TOLERANCE, TOLERANCE, relative_error, worst
from deltaflux.bench.inputs import RAGGED, Shape, make_inputs
from deltaflux.bench.job import Inputs, Job, Problems, training_step
from deltaflux.bench.timing import Call

SHAPES = (
    Shape(16, 32, (8192,)),
    Shape(16, 32, RAGGED),
    Shape(16, 32, (4096,) * 8),
    Shape(16, 16, (2048,) * 4),
    Shape(2, 8, (32768,)),
    Shape(30, 30, (8192,), keys=96, values=192),
)
_NAMES = ("q", "k", "v", "g", "beta")


def _inputs(shape: Shape, gates: str, dtype: torch.dtype, device: torch.device) -> Inputs:
    inputs = make_inputs(shape, gates, dtype, device)
    return {name: inputs[name] for name in (*_NAMES, "cu_seqlens")} | {"use_qk_l2norm_in_kernel": True}


def _problems(gpu: bool) -> Problems:
    """The CPU has its own job."""
    problems = [(shape, gates) for shape in SHAPES for gates in ("mixed", "slow")] if gpu else []
    return {f"{shape} {gates}": partial(_inputs, shape, gates) for shape, gates in problems}


def _upstream(v: Tensor) -> Tensor:
    return torch.randn(v.shape, generator=torch.Generator(v.device).manual_seed(1), device=v.device).to(v.dtype)


def _step(function: Callable[..., Any], inputs: Inputs) -> Call:
    return training_step(function, inputs, _NAMES, _upstream(inputs["v"]))


def _peer(bind: Callable[[Inputs], "partial[Any]"], inputs: Inputs) -> Call:
    call = bind(inputs)
    return _step(call.func, call.keywords)


def _checker(inputs: Inputs) -> Callable[[Any], float]:
    """On the first key head and its value heads. Each error is scaled to the output's tolerance from its own."""
    dtype, group = inputs["v"].dtype, inputs["v"].shape[2] // inputs["k"].shape[2]
    heads = dict(zip(("o", *_NAMES), (group, 1, 1, group, group, group), strict=True))
    limits = (TOLERANCE[dtype], *[GRADIENT_TOLERANCE[dtype][0]] * 3, *[GRADIENT_TOLERANCE[dtype][1]] * 2)
    wide = {name: inputs[name][:, :, : heads[name]].double() for name in _NAMES}
    upstream = _upstream(inputs["v"])[:, :, :group].double()
    exact: Any = training_step(chunk_gated_delta_rule, inputs | wide, _NAMES, upstream)()

    def error(results: Any) -> float:
        pairs = zip(results, heads.values(), exact, limits, strict=True)
        return worst(relative_error(x[:, :, :count], e, 2) * TOLERANCE[dtype] / limit for x, count, e, limit in pairs)

    return error


_PEERS = {"fla": partial(_peer, peers.fla_prefill), "flash_qla": partial(_peer, peers.flash_qla_prefill)}
JOBS = {"training": Job(chunk_gated_delta_rule, _problems, _PEERS, _checker, bind=_step, shares_check=True)}
