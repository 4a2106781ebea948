"""The launches of a training step on `hopper`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deltaflux.device.segments import STEP
from deltaflux.ops.delta_rule.hopper import gradients, plan, schedule
from deltaflux.ops.delta_rule.hopper.config import NARROW
from deltaflux.ops.delta_rule.kernel_arguments import new_states
from deltaflux.ops.delta_rule.problem import GateParts, Problem, Scan
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch

BLOCK = STEP.value


def new_saved(problem: Problem, gpu: Gpu) -> list[Tensor]:
    """Y, the states, and the maps of the pieces."""
    states = new_states(problem, problem.initial_state, BLOCK, torch.bfloat16)
    return [problem.v.new_empty(problem.v.shape), states, plan.new_maps(problem, schedule.most_cuts(problem, gpu))]


def plan_forward(problem: Problem, scan: Scan, saved: Sequence[Tensor], gpu: Gpu, every: bool) -> list[Launch]:
    return plan.plan_scan(problem, scan, gpu, every, saved[2])


new_parts = gradients.new_parts


def plan_backward(
    problem: Problem,
    forward: Scan,
    reverse: Scan,
    saved: Sequence[Tensor],
    targets: Sequence[Tensor],
    parts: GateParts,
    gpu: Gpu,
    every: bool,
) -> list[Launch]:
    """`targets` are dq and dk."""
    states = new_states(problem, reverse.initial_state, BLOCK, torch.bfloat16)
    reverse = reverse._replace(states=states)
    flags = states.new_empty(*parts.g.shape[:2], NARROW.slices(problem.v.shape[3]), dtype=torch.int32)
    scans = plan.plan_scan(problem, reverse, gpu, every, saved[2], flags)
    return [
        *scans,
        gradients.plan(problem, forward, reverse, targets, parts, flags, gpu)._replace(scratch=(states, flags)),
    ]
