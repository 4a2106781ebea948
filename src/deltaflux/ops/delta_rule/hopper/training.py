"""The launches of a training step on `hopper`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deltaflux.device.segments import STEP
from deltaflux.ops.delta_rule.hopper import gradients, plan, schedule
from deltaflux.ops.delta_rule.hopper.config import NARROW
from deltaflux.ops.delta_rule.kernel_arguments import GateParts, new_states
from deltaflux.ops.delta_rule.problem import Gradients, Problem, Scan
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import count_blocks

BLOCK = STEP.value


def new_saved(problem: Problem, gpu: Gpu) -> list[Tensor]:
    """Y, the states, and the maps of the pieces."""
    states = new_states(problem, problem.initial_state, BLOCK, torch.bfloat16)
    return [problem.v.new_empty(problem.v.shape), states, plan.new_maps(problem, schedule.most_cuts(problem, gpu))]


def plan_forward(problem: Problem, scan: Scan, saved: Sequence[Tensor], gpu: Gpu, every: bool) -> list[Launch]:
    return plan.plan_scan(problem, scan, gpu, every, saved[2])


def plan_backward(
    problem: Problem, forward: Scan, reverse: Scan, saved: Sequence[Tensor], targets: Gradients, gpu: Gpu, every: bool
) -> tuple[list[Launch], GateParts]:
    states = new_states(problem, reverse.initial_state, BLOCK, torch.bfloat16)
    batch, tokens, heads, values = problem.v.shape
    blocks = count_blocks(problem.cu_seqlens, batch, tokens, BLOCK)
    reverse = reverse._replace(states=states)
    flags = states.new_empty(blocks, heads, NARROW.slices(values), dtype=torch.int32)
    scans = plan.plan_scan(problem, reverse, gpu, every, saved[2], flags)
    launch, parts = gradients.plan(problem, forward, reverse, targets[:2], flags, gpu)
    return [*scans, launch._replace(scratch=(*launch.scratch, states, flags))], parts
