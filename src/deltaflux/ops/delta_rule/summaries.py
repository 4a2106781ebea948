"""What each sequence of a call does to the state, without its outputs.

With states stored as [V, K], a sequence maps the state that enters it to S M + N, and the gradient of the state that
leaves it to D M^T + N'. The problems here are checked and packed, and have `state_v_first` and no initial state.
"""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import backends, training
from deltaflux.ops.delta_rule.problem import TENSORS, Problem, Scan
from deltaflux.runtime import replay
from deltaflux.runtime.devices import Gpu, describe_gpu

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


def _backend(problem: Problem) -> str:
    return backends.choose(problem) if backends.uses_kernel(problem) else "torch"


def _new_steps(problem: Problem) -> Tensor:
    return problem.v.new_empty(problem.state_shape, dtype=problem.state_dtype)


def plan_forward(problem: Problem, steps: Tensor, parts: Tensor, gpu: Gpu, every: bool) -> list["Launch"]:
    """On `hopper`, which stores M in two parts."""
    return [*backends.kernels("hopper.plan").plan_summary(problem, Scan(problem.v, steps, None, steps), parts, gpu)]


def summarise(problem: Problem) -> tuple[Tensor, Tensor]:
    """N [sequences, HV, V, K] and M [sequences, HV, K, K]."""
    inputs, options, values = problem[:TENSORS], (*problem[TENSORS:], "summary"), problem.v.shape[3]
    if not (results := replay.replay(inputs, options)):
        if _backend(problem) != "hopper":
            _, state = _scan_identity(problem, values)
            return state[:, :, :values], state[:, :, values:]
        results = _new_steps(problem), backends.kernels("hopper.plan").new_maps(problem, problem.sequences)
        backends.launch(problem, partial(plan_forward, problem, *results), inputs, options, results)
    return results[0], results[1].sum(2, dtype=torch.float32)


def plan_reverse(problem: Problem, grad_o: Tensor, steps: Tensor, gpu: Gpu, every: bool) -> list["Launch"]:
    """Where training runs on `triton`, this is its reverse scan, of which all else is scratch."""
    scan = Scan(grad_o, steps, None, steps, reverse=True)
    if training.saving_kernels(problem, backends.choose(problem)) is not backends.kernels("portable.training"):
        return [*backends.kernels("hopper.plan").plan_summary(problem, scan, None, gpu)]
    z, states = backends.kernels("portable.training").new_saved(problem, gpu)
    scan = scan._replace(o=grad_o.new_empty(grad_o.shape), solved=z, states=states)
    *launches, last = backends.kernels("portable.scan").plan_scan(problem, scan, gpu, every)
    return [*launches, last._replace(scratch=(*last.scratch, scan.o, z, states))]


def _reverse_by_queries(problem: Problem, grad_o: Tensor) -> Tensor:
    """Each output is linear in the entering state, o_t = S r_t + ..., and the identity's columns give r_t."""
    q, k, grad_o = (x.to(problem.state_dtype) for x in (problem.q, problem.k, grad_o))
    queries, _ = _scan_identity(problem._replace(q=q, k=k, v=grad_o), 0)
    lengths = problem.cu_seqlens.diff().tolist()  # type: ignore[union-attr]
    pairs = zip(grad_o[0].split(lengths), queries[0].split(lengths), strict=True)
    with torch.autocast("cpu", enabled=False):
        return torch.stack([torch.einsum("thv,thk->hvk", *pair) for pair in pairs]).contiguous()


def _reverse_by_autograd(problem: Problem, grad_o: Tensor) -> Tensor:
    zeros = grad_o.new_zeros(problem.state_shape, dtype=problem.state_dtype)
    pullback = torch.func.vjp(lambda state: backends.run_torch(problem._replace(initial_state=state))[0], zeros)[1]
    return pullback(grad_o)[0].contiguous()  # type: ignore[no-any-return]


def summarise_reverse(problem: Problem, grad_o: Tensor) -> Tensor:
    """N', which is the gradient of the entering state when that of the leaving one is zero."""
    inputs, options = (*problem[:TENSORS], grad_o), (*problem[TENSORS:], "reverse summary")
    if results := replay.replay(inputs, options):
        return results[0]  # type: ignore[no-any-return]
    if (backend := _backend(problem)) == "torch":
        return _reverse_by_autograd(problem, grad_o)
    if backend == "cpu":  # It has no reverse scan apart from the whole backward pass.
        return _reverse_by_queries(problem, grad_o)
    steps = _new_steps(problem)
    backends.launch(problem, partial(plan_reverse, problem, grad_o, steps), inputs, options, (steps,))
    return steps


def carry(problem: Problem, steps: Tensor, maps: Tensor, states: Tensor, reverse: bool = False) -> None:
    """Take states through maps in turn, in place: `states[:, n + 1] = states[:, n] @ maps[:, n] + steps[:, n]`.

    In reverse, `states[:, n]` comes from `states[:, n + 1]` and the transposed map. All are [B, turns, HV, rows, K], of
    dense matrices. `states` has a turn more, or a single one that each result replaces, and may have further rows, to
    which nothing is added. The problem chooses the back end.
    """
    if not (turns := steps.shape[1]):
        return
    inputs = steps, maps, states.expand(-1, turns + 1, -1, -1, -1)
    options = ("carry", reverse, problem.backend, steps.stride(), inputs[2].stride())
    if replay.replay(inputs, options):
        return
    if _backend(problem) in ("hopper", "triton"):
        launch = backends.kernels("portable.carry").plan(*inputs, reverse, describe_gpu(states.device))
        return replay.run_and_record([launch], inputs, options, inputs[2:])
    for n in range(turns)[:: -1 if reverse else 1]:
        # Products in float32 would follow autocast and PyTorch's TF32 setting.
        state = inputs[2][:, n + reverse].double() @ (maps[:, n].mT if reverse else maps[:, n]).double()
        state[:, :, : steps.shape[3]] += steps[:, n]
        inputs[2][:, n + 1 - reverse].copy_(state)
