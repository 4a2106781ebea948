"""What each sequence of a call does to the state, without its outputs.

With states stored as [V, K], a sequence maps the state that enters it to S M + N, and the gradient of the state that
leaves it to D M^T + N'. The problems here are checked and packed, and have `state_v_first` and no initial state.
"""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import TENSORS, Problem, Scan
from deltaflux.runtime import replay
from deltaflux.runtime.devices import Gpu

if TYPE_CHECKING:
    from deltaflux.runtime.launch import Launch


def _scan_identity(problem: Problem, values: int) -> tuple[Tensor, Tensor]:
    """Value columns are independent. After the first `values` come K more, which start as the identity with v = 0."""
    sequences, heads, _, keys = problem.state_shape
    initial = problem.v.new_zeros(sequences, heads, values + keys, keys, dtype=problem.state_dtype)
    initial.diagonal(-values, 2, 3).fill_(1)
    v = torch.nn.functional.pad(problem.v[..., :values], (0, keys))
    problem = problem._replace(v=v, initial_state=initial, output_final_state=True)
    return backends.run(problem[:TENSORS], problem[TENSORS:])  # type: ignore[return-value]


def summarise(problem: Problem) -> tuple[Tensor, Tensor]:
    """N [sequences, HV, V, K] and M [sequences, HV, K, K]."""
    values = problem.v.shape[3]
    _, state = _scan_identity(problem, values)
    return state[:, :, :values], state[:, :, values:]


def _plan_reverse(problem: Problem, scan: Scan, gpu: Gpu, every: bool) -> list["Launch"]:
    z, states = backends.kernels("portable.training").new_saved(problem, gpu)
    *launches, last = backends.kernels("portable.scan").plan_scan(problem, scan._replace(solved=z, states=states), gpu)
    return [*launches, last._replace(scratch=(*last.scratch, scan.o, z, states))]


def _reverse_by_queries(problem: Problem, grad_o: Tensor) -> Tensor:
    """Each output is linear in the entering state, o_t = S r_t + ..., and the identity's columns give r_t."""
    q, k, grad_o = (x.to(problem.state_dtype) for x in (problem.q, problem.k, grad_o))
    queries, _ = _scan_identity(problem._replace(q=q, k=k, v=grad_o), 0)
    lengths = problem.cu_seqlens.diff().tolist()  # type: ignore[union-attr]
    pairs = zip(grad_o[0].split(lengths), queries[0].split(lengths), strict=True)
    with torch.autocast("cpu", enabled=False):
        return torch.stack([torch.einsum("thv,thk->hvk", *pair) for pair in pairs])


def _reverse_by_autograd(problem: Problem, grad_o: Tensor) -> Tensor:
    zeros = grad_o.new_zeros(problem.state_shape, dtype=problem.state_dtype)
    pullback = torch.func.vjp(lambda state: backends.run_torch(problem._replace(initial_state=state))[0], zeros)[1]
    return pullback(grad_o)[0]  # type: ignore[no-any-return]


def summarise_reverse(problem: Problem, grad_o: Tensor) -> Tensor:
    """N', which is the gradient of the entering state when that of the leaving one is zero."""
    inputs, options = (*problem[:TENSORS], grad_o), (*problem[TENSORS:], "reverse summary")
    if results := replay.replay(inputs, options):
        return results[0]  # type: ignore[no-any-return]
    if not backends.uses_kernel(problem):
        return _reverse_by_autograd(problem, grad_o)
    if backends.choose(problem) == "cpu":  # It has no reverse scan apart from the whole backward pass.
        return _reverse_by_queries(problem, grad_o)
    step = grad_o.new_empty(problem.state_shape, dtype=problem.state_dtype)
    scan = Scan(grad_o, grad_o.new_empty(grad_o.shape), None, step, reverse=True)
    backends.launch(problem, partial(_plan_reverse, problem, scan), inputs, options, (step,))
    return step
