"""A call that needs gradients: what its forward pass saves, and its backward pass.

On a GPU the forward scan keeps Y and a state for each block of tokens. The reverse scan gives dV and the gradients of
those states, after which all blocks are independent.
"""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import TENSORS, GateParts, Gradients, Problem, Scan, new_like
from deltaflux.runtime import replay
from deltaflux.runtime.devices import Gpu, describe_gpu
from deltaflux.runtime.operation import Results

if TYPE_CHECKING:
    from deltaflux.runtime.launch import Launch


def saving_kernels(problem: Problem, backend: str) -> ModuleType:
    """The module that plans a training step on a GPU.

    What float16 saves needs float32's range, and only the portable kernels multiply such operands.
    """
    hopper = backend == "hopper" and problem.v.dtype == torch.bfloat16
    return backends.kernels("hopper.training" if hopper else "portable.training")


def new_saved(problem: Problem) -> list[Tensor]:
    """What is kept besides the inputs. The other back ends, and the recurrent form, compute it again."""
    backend = backends.choose(problem)
    if backend not in ("hopper", "triton") or problem.form != "chunk":
        return []
    return [*saving_kernels(problem, backend).new_saved(problem, describe_gpu(problem.v.device))]


def plan_forward(module: ModuleType, problem: Problem, outputs: Sequence[Any], gpu: Gpu, every: bool) -> list["Launch"]:
    """`outputs` are the results and then what is saved. With `every`, all that any length could launch."""
    o, final_state, *saved = outputs
    scan = Scan(problem.v, o, problem.initial_state, final_state, *saved[:2])
    return [*module.plan_forward(problem, scan, saved, gpu, every)]


def new_sums(module: ModuleType, problem: Problem, gpu: Gpu) -> list[Any]:
    """What the backward pass makes first: the gradients of q, k, v and the initial state, and then `GateParts`."""
    return [*new_like(problem.q, problem.k, problem.v, problem.initial_state), *module.new_parts(problem, gpu)]


def plan_backward(
    module: ModuleType, problem: Problem, given: Sequence[Any], sums: Sequence[Any], gpu: Gpu, every: bool
) -> list["Launch"]:
    """`given` are the results' gradients and then what was saved. `sums` are `new_sums`."""
    grad_o, grad_final_state, *saved = given
    forward = Scan(problem.v, problem.v, problem.initial_state, None, *saved[:2])
    reverse = Scan(grad_o, sums[2], grad_final_state, sums[3], reverse=True)
    return [*module.plan_backward(problem, forward, reverse, saved, sums[:2], GateParts(*sums[4:]), gpu, every)]


def _join(sums: Sequence[Any], gates: Sequence[Any]) -> Gradients:
    return Gradients._make((*sums[:3], *gates, sums[3]))


def plan_gates(problem: Problem, sums: Sequence[Any], gates: Sequence[Any], *_: object) -> list["Launch"]:
    """`gates` are the gradients of g, beta, A_log and dt_bias."""
    return [*backends.kernels("portable.gate_gradients").plan(problem, GateParts(*sums[4:]), _join(sums, gates))]


def run_saving(problem: Problem) -> tuple[Results, Sequence[Tensor]]:
    inputs, options = problem[:TENSORS], (*problem[TENSORS:], "saving")
    if not (outputs := replay.replay(inputs, options)):
        saved = new_saved(problem)
        if not saved or not backends.uses_kernel(problem):
            return backends.run(inputs, problem[TENSORS:]), saved
        module, outputs = saving_kernels(problem, backends.choose(problem)), (*problem.new_outputs(), *saved)
        backends.launch(problem, partial(plan_forward, module, problem, outputs), inputs, options, outputs)
    return outputs[:2], outputs[2:]


def run_backward(problem: Problem, saved: Sequence[Tensor], upstream: Results) -> list[Tensor]:
    grad_o, grad_final_state = upstream
    if grad_o is None:
        grad_o = problem.v.new_zeros(()).expand(problem.v.shape)
    given = (grad_o, grad_final_state, *saved)
    inputs, options = (*problem[:TENSORS], *given), (*problem[TENSORS:], "backward")
    if not (sums := replay.replay(inputs, options)):
        backend = backends.choose(problem)
        if backend == "cpu":
            return _cpu_backward(problem, grad_o, grad_final_state)
        if problem.form == "recurrent":
            return _recurrent_backward(problem, grad_o, grad_final_state)
        module = saving_kernels(problem, backend)
        sums = new_sums(module, problem, describe_gpu(problem.v.device))
        backends.launch(problem, partial(plan_backward, module, problem, given, sums), inputs, options, sums)

    # The gates' gradients come apart, when the reverse scan's states are gone, which lowers the peak of memory.
    inputs, options = (*problem[:TENSORS], *sums), (*problem[TENSORS:], "gates")
    if not (gates := replay.replay(inputs, options)):
        gates = new_like(problem.g, problem.beta, problem.A_log, problem.dt_bias)
        backends.launch(problem, partial(plan_gates, problem, sums, gates), inputs, options, gates)
    return [x for x in _join(sums, gates) if x is not None]


def _cpu_backward(problem: Problem, grad_o: Tensor, grad_final_state: Tensor | None) -> list[Tensor]:
    gradients = problem.new_gradients()
    replay.run_once(backends.kernels("cpu.backward").plan(problem, grad_o, grad_final_state, gradients), problem.v)
    return [x for x in gradients if x is not None]


def _recurrent_backward(problem: Problem, grad_o: Tensor, grad_final_state: Tensor | None) -> list[Tensor]:
    """The recurrent form works in float32 throughout, and so does this, in chunks."""
    wide = problem._replace(q=problem.q.float(), k=problem.k.float(), v=problem.v.float(), form="chunk")
    gradients = run_backward(wide, run_saving(wide)[1], (grad_o.float(), grad_final_state))
    return [*(x.to(problem.v.dtype) for x in gradients[:3]), *gradients[3:]]
