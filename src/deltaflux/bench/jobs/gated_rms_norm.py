"""The jobs of the gated norm."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from deltaflux import gated_rms_norm
from deltaflux.bench.job import Inputs, Problems
from deltaflux.bench.pointwise import forward_and_training
from deltaflux.ops.gated_rms_norm import reference


def _inputs(tokens: int, heads: int, width: int, layout: str, dtype: torch.dtype, device: torch.device) -> Inputs:
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
    gate = random(tokens, heads * (3 if layout == "slice" else 1), width)[:, -heads:]
    return {"x": random(tokens, heads, width), "gate": gate, "weight": random(width)}


def _problems(gpu: bool) -> Problems:
    sizes = [(tokens, 32, 128, "dense") for tokens in ((1, 256, 2048, 8192, 32768) if gpu else (1, 256, 2048))]
    if gpu:
        heads = ((64, 64), (32, 96), (30, 192), (16, 256), (9, 384), (6, 512))
        sizes += [(8192, 32, 128, "slice"), *((8192, count, width, "dense") for count, width in heads)]
    return {"{}x{}x{} {}".format(*size): partial(_inputs, *size) for size in sizes}


def _fla(x: Tensor, gate: Tensor, weight: Tensor) -> Any:
    return importlib.import_module("fla.modules.norm.fused_norm_gate").rms_norm_gated(x, gate, weight, None)


def _plain(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, 1e-6) * silu(gate)


JOBS = forward_and_training(
    "norm", gated_rms_norm, reference.gated_rms_norm, {"fla": _fla, "pytorch": _plain}, _problems
)
