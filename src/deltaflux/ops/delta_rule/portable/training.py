"""The launches of a training step on `triton`."""

from collections.abc import Sequence

from torch import Tensor

from deltaflux.ops.delta_rule.kernel_arguments import new_states
from deltaflux.ops.delta_rule.portable import gradients, scan
from deltaflux.ops.delta_rule.portable.config import BLOCK, working_dtype
from deltaflux.ops.delta_rule.problem import GateParts, Problem, Scan
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def new_saved(problem: Problem, gpu: Gpu) -> list[Tensor]:
    """Y, and the states, whose memory `prepared.saved_rows` lays out."""
    dtype = working_dtype(problem)
    return [problem.v.new_empty(problem.v.shape, dtype=dtype), new_states(problem, problem.initial_state, BLOCK, dtype)]


def plan_forward(problem: Problem, forward: Scan, saved: Sequence[Tensor], gpu: Gpu, every: bool) -> list[Launch]:
    return scan.plan_scan(problem, forward, gpu, every)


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
    z, states = new_saved(problem._replace(initial_state=reverse.initial_state), gpu)
    reverse = reverse._replace(solved=z, states=states)
    *launches, last = gradients.plan(problem, forward, reverse, targets, parts, gpu)
    return [*scan.plan_scan(problem, reverse, gpu, every), *launches, last._replace(scratch=(z, states))]
