"""Block sizes and precisions of the portable kernels.

Sizes were measured on an H100, and each fits the 64 KiB of shared memory of the smallest supported GPU. No product has
64 rows: from there on Triton 3.6 uses wgmma, which it can miscompile when one product feeds another.
"""

from typing import NamedTuple

import torch

from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu

BLOCK = 64
"""Tokens between the states that training saves."""


class Config(NamedTuple):
    """Of the scan."""

    chunk: int  # Tokens a step.
    keys: int  # Columns of a block of the state.
    values: int  # Value columns a program.
    stages: int
    precision: str  # As `device.products` names them.
    inverse_precision: str
    warps: int


class GradientConfig(NamedTuple):
    rows: int  # Tokens a program.
    keys: int  # Columns of a block of dq and dk.
    values: int  # Value columns a step.
    precision: str
    warps: int
    stages: int


def working_dtype(problem: Problem) -> torch.dtype:
    """Of what one kernel of a training step leaves for another.

    float16 lacks the range. Short keys are so alike that their gradients need more than bfloat16's precision.
    """
    return torch.bfloat16 if problem.v.dtype == torch.bfloat16 and problem.k.shape[3] >= 32 else torch.float32


def _precisions(problem: Problem, gpu: Gpu, training: bool) -> tuple[str, str]:
    """Of products in general, and of the inverse. Only some AMD GPUs have TF32, and all have float32 products."""
    eleven_bits, exact = ("ieee", "ieee") if gpu.amd else ("tf32", "split")
    if problem.v.dtype == torch.float32:
        return exact, exact
    dtype = working_dtype(problem) if training else problem.v.dtype
    return "bf16" if dtype == torch.bfloat16 else eleven_bits, eleven_bits


def choose_config(problem: Problem, gpu: Gpu, training: bool) -> Config:
    """Chunks are short where the inverse is on the scan's path, and where accuracy needs it."""
    wide, precisions = problem.k.shape[3] > 128, _precisions(problem, gpu, training)
    if problem.v.dtype == torch.float32:
        return Config(16, 64, 16, 1, *precisions, warps=4) if wide else Config(16, 64, 16, 2, *precisions, warps=2)
    if training and precisions[0] == "bf16" and not wide:
        return Config(32, 64, 16, 3, *precisions, warps=2)
    return Config(16, 64, 16 if wide else 32, 2, *precisions, warps=2)


def choose_gradient_config(problem: Problem, gpu: Gpu) -> GradientConfig:
    precision, _ = _precisions(problem, gpu, training=True)
    if precision == "bf16":
        values = 16 if problem.v.shape[3] % 8 else 64  # Unaligned loads take a register for each element.
        return GradientConfig(16, 128 if problem.k.shape[3] > 64 else 64, values, precision, warps=4, stages=2)
    return GradientConfig(16, 64, 32, precision, warps=4, stages=2)
