"""What a stretch of tokens does to the state, without its outputs.

With states stored as [V, K], the stretch maps the state that enters it to S M + N, and the gradient of the state that
leaves it to D M^T + N'. The problems here are checked and dense, and have `state_v_first` and at least one token.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import TENSORS, Problem, Scan
from deltaflux.runtime.devices import Gpu

if TYPE_CHECKING:
    from deltaflux.runtime.launch import Launch


def _scan(problem: Problem) -> tuple[Tensor, Tensor]:
    problem = problem._replace(output_final_state=True)
    return backends.run(problem[:TENSORS], problem[TENSORS:])  # type: ignore[return-value]


def _identity(problem: Problem) -> Tensor:
    batch, heads, _, keys = problem.state_shape
    return torch.eye(keys, dtype=problem.state_dtype, device=problem.v.device).expand(batch, heads, keys, keys)


def _leaving_state_and_map(problem: Problem) -> tuple[Tensor, Tensor]:
    """Value columns are independent, and M is what becomes of K further ones that start as the identity with v = 0."""
    values, keys = problem.state_shape[2:]
    initial = torch.nn.functional.pad(_identity(problem), (0, 0, values, 0))
    if problem.initial_state is not None:
        initial[:, :, :values] = problem.initial_state
    _, state = _scan(problem._replace(v=torch.nn.functional.pad(problem.v, (0, keys)), initial_state=initial))
    return state[:, :, :values], state[:, :, values:]


def summarise(problem: Problem, with_map: bool) -> tuple[Tensor, Tensor | None]:
    """The state that leaves, which is N without an initial state, and M [B, HV, K, K] if it is asked for."""
    return _leaving_state_and_map(problem) if with_map else (_scan(problem)[1], None)


def _plan_reverse(problem: Problem, scan: Scan, gpu: Gpu, every: bool) -> list["Launch"]:
    z, states = backends.kernels("portable.training").new_saved(problem._replace(initial_state=scan.initial_state), gpu)
    *launches, last = backends.kernels("portable.scan").plan_scan(problem, scan._replace(solved=z, states=states), gpu)
    return [*launches, last._replace(scratch=(*last.scratch, scan.o, z, states))]


def _reverse_by_queries(problem: Problem, grad_o: Tensor, grad_leaving: Tensor | None) -> Tensor:
    """Each output is linear in the entering state, o_t = S r_t + ..., and the identity's columns give r_t."""
    q, k, grad_o = (x.to(problem.state_dtype) for x in (problem.q, problem.k, grad_o))
    v = k.new_zeros(()).expand(*problem.g.shape, k.shape[3])
    queries, matrix = _scan(problem._replace(q=q, k=k, v=v, initial_state=_identity(problem)))
    with torch.autocast(k.device.type, enabled=False):
        gradient = torch.einsum("bthv,bthk->bhvk", grad_o, queries)
        return gradient if grad_leaving is None else gradient + grad_leaving @ matrix.mT


def summarise_reverse(problem: Problem, grad_o: Tensor, grad_leaving: Tensor | None) -> Tensor:
    """The gradient of the entering state, which is N' without that of the leaving one."""
    problem = problem._replace(initial_state=None)
    if not backends.uses_kernel(problem) or backends.choose(problem) == "cpu":
        return _reverse_by_queries(problem, grad_o, grad_leaving)
    gradient = grad_o.new_empty(problem.state_shape, dtype=problem.state_dtype)
    scan = Scan(grad_o, grad_o.new_empty(grad_o.shape), grad_leaving, gradient, reverse=True)
    inputs, options = (*problem[:TENSORS], grad_o, grad_leaving), (*problem[TENSORS:], "reverse summary")
    backends.launch(problem, partial(_plan_reverse, problem, scan), inputs, options, (gradient,))
    return gradient


def compose(state: Tensor, steps: Sequence[Tensor], maps: Sequence[Tensor]) -> Tensor:
    """Take a state through S <- S M + N for each N and M in turn.

    The products are float64, because those of float32 would follow autocast and PyTorch's TF32 setting.
    """
    wide = state.double().flatten(0, 1)
    for step, matrix in zip(steps, maps, strict=True):
        wide = torch.baddbmm(step.double().flatten(0, 1), wide, matrix.double().flatten(0, 1))
    return wide.view(state.shape).to(state.dtype)
