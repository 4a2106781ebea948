"""Block sizes, precisions and schedules of the portable kernels.

Sizes were measured on an H100, with and without wgmma. They fit the shared memory of every supported GPU.
"""

import math
from typing import NamedTuple

import torch

from deltaflux.device.segments import STEP
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu

BLOCK = 64
"""Tokens between the states that training saves."""

_NEVER = 2**31 - 1
# Costs count the tokens that a scan gets through in the same time.
_SUMMARY_COST = 0.65  # For each token.
_CUT_COST = 192
_COMPOSE_COST = 128  # For each cut of a sequence.


class Config(NamedTuple):
    """Of the scan."""

    chunk: int  # Tokens a step.
    keys: int  # Columns of a block of the state.
    values: int  # Value columns a program, 16 for each warp.
    stages: int
    reload: bool  # Whether k is loaded again for the update, where holding it would take too many registers.


class Schedule(NamedTuple):
    """`device.segments` explains the cuts."""

    cuts: int = 0
    spacing: int = _NEVER
    longest: int = _NEVER


class Formats(NamedTuple):
    """As `device.planes` names them."""

    operands: str
    inverse: str


class GradientConfig(NamedTuple):
    keys: int  # Columns of a block of dq and dk.
    step: int  # Terms of a product's sum that are loaded together.
    precision: str
    warps: int
    stages: int


def working_dtype(problem: Problem) -> torch.dtype:
    """Of what one kernel of a training step leaves for another.

    float16 lacks the range. Short keys are so alike that their gradients need more than bfloat16's precision.
    """
    return torch.bfloat16 if problem.v.dtype == torch.bfloat16 and problem.k.shape[3] >= 32 else torch.float32


def choose_precision(problem: Problem, gpu: Gpu) -> str:
    """For float32 operands, as `device.products` names it. Only some AMD GPUs have TF32."""
    return "ieee" if gpu.amd else "split" if problem.v.dtype == torch.float32 else "tf32"


def choose_formats(problem: Problem, training: bool) -> Formats:
    """On similar keys, the rounding of T to bfloat16 would be most of the gradients' error."""
    if problem.v.dtype == torch.float32:
        return Formats("fp16x2", "fp16x2")
    if (working_dtype(problem) if training else problem.v.dtype) == torch.bfloat16:
        return Formats("bf16", "bf16x2" if training else "bf16")
    return Formats("fp16", "fp16")


def choose_config(problem: Problem, gpu: Gpu) -> Config:
    """Blocks are as wide as the registers allow, because on Hopper each product is waited for."""
    keys, dtype = problem.k.shape[3], problem.v.dtype
    values = 16 if problem.v.shape[3] <= 16 else 64
    block = 32 if keys <= 32 or 64 < keys <= 96 else 128 if 96 < keys <= 128 and dtype == torch.bfloat16 else 64
    if dtype == torch.float32 and keys > 128:
        return Config(16, block, values, stages=1, reload=True)
    # Short keys are so alike that long chunks lose accuracy, and one warp lacks the registers for long keys.
    chunk = 16 if keys < 32 or (keys > 128 and values == 16) else 32
    large = keys > 128 or dtype == torch.float32
    if gpu.amd:  # It has the most registers and the least shared memory.
        return Config(chunk, block, values, stages=1 if dtype == torch.float32 else 2, reload=False)
    from_registers = values == 16 or not gpu.large_products
    return Config(chunk, block, values, stages=2 if large else 3, reload=large and from_registers)


def choose_schedule(problem: Problem, config: Config, gpu: Gpu, every: bool) -> Schedule:
    """As many pieces as keep the processors busy. With `every`, a stand-in that is only for compiling."""
    # A program that does not load ahead leaves time for a second one.
    resident = 2 if config.stages < 3 and gpu.large_products else 1
    batch, tokens, heads, values = problem.v.shape
    total, pieces = batch * tokens, resident * gpu.processors // (heads * -(-values // config.values))
    if pieces <= resident or problem.batch_invariant:
        return Schedule()
    if every:
        return Schedule(min(pieces - 1, 2))
    length = total / problem.sequences
    spacing = max(total // pieces, math.isqrt(int(length) * _COMPOSE_COST // 2), STEP.value) + 1
    # Pieces between two cuts also need their maps, and their programs then share processors.
    cost = (1 + _SUMMARY_COST * (1.4 if pieces > 2 else 1)) * (1.25 if resident > 1 else 1)
    longest = int(spacing * cost + _CUT_COST + max(length // spacing - 1, 0) * _COMPOSE_COST)
    # The lengths are on the device. Looking for long sequences costs two launches, so it must be likely to find one.
    if longest >= max(length, tokens / 2) or total > _NEVER // 2:
        return Schedule()
    return Schedule(total // spacing, spacing, longest)


def choose_gradient_config(problem: Problem, gpu: Gpu) -> GradientConfig:
    if working_dtype(problem) == torch.float32:
        if (precision := choose_precision(problem, gpu)) == "tf32":
            return GradientConfig(64, 32, "rounded", warps=4, stages=3)
        return GradientConfig(64, 32, precision, warps=4, stages=2)
    step = 16 if problem.v.shape[3] % 8 or problem.k.shape[3] % 8 else 64  # Unaligned loads take more registers.
    return GradientConfig(128 if problem.k.shape[3] > 64 else 64, step, "bf16", warps=4, stages=2)
