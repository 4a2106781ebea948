"""Run the scan on real tensors: validate, choose a back end, and launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deltaflux.ops.ssm_scan import generic
from deltaflux.ops.ssm_scan.portable.config import Machine
from deltaflux.ops.ssm_scan.problem import Problem, check
from deltaflux.runtime import dispatch, replay
from deltaflux.runtime.devices import describe_gpu
from deltaflux.runtime.operation import Fields, Operation, Results


def _triton_limit(problem: Problem) -> str | None:
    batch, tokens, inputs = problem.u.shape
    if batch * (tokens + 1) > 2**30 or max(inputs, *problem.C.shape) > 2**14:
        return "it takes up to 2^30 tokens, and widths up to 16,384"
    return dispatch.float64_limit(problem.u.dtype)


def _cpu_limit(problem: Problem) -> str | None:
    if (reason := dispatch.float64_limit(problem.u.dtype)) or problem.backend == "cpu" or problem.lift == 1:
        return reason
    from deltaflux.ops.ssm_scan.cpu.banded import few_diagonals

    return "lifting saves work on a dense A" if few_diagonals(problem.A.float()) is None else None


_LIMITS = {"triton": _triton_limit, "cpu": _cpu_limit, "torch": lambda problem: None}


def _choose(problem: Problem) -> str:
    name = dispatch.choose(_LIMITS, problem, problem.u.device, problem.backend)
    return name if problem.u.numel() and problem.C.numel() else "torch"


def _machine(device: torch.device) -> Machine:
    return Machine(describe_gpu(device), hopper=dispatch.why_unusable("hopper", device) is None)


def _forward(inputs: Fields, options: Fields, saving: bool) -> tuple[Tensor, ...]:
    """y and the last state, and when saving, every state."""
    key = ("ssm_scan", saving, *options)
    if results := replay.replay(inputs, key):
        return results  # type: ignore[no-any-return]
    problem = check(Problem(*inputs, *options))
    if (backend := _choose(problem)) == "torch":
        return *generic.forward(problem), *([problem.new_states()] if saving else [])
    if backend == "cpu":
        from deltaflux.ops.ssm_scan.cpu import passes

        return passes.forward(problem)[: 2 + saving]
    from deltaflux.ops.ssm_scan.portable import plan

    outputs, machine = problem.new_outputs(), _machine(problem.u.device)
    if problem.u.shape[1] == 1 and not saving:
        replay.run_and_record(plan.token(problem, outputs, machine), inputs, key, outputs)
        return outputs
    states = problem.new_states()
    launches = plan.scan(problem, (problem.u, problem.initial_state), outputs, states, machine, keep_states=saving)
    results = (*outputs, states) if saving else outputs
    replay.run_and_record(launches, inputs, key, results)
    return results


def run_saving(problem: Problem) -> tuple[Results, Sequence[Tensor]]:
    results = _forward(problem[:6], problem[6:], saving=True)
    return results[:2], results[2:]


def run_backward(problem: Problem, saved: Sequence[Tensor], gradients: Results) -> list[Tensor]:
    dy, dh = gradients
    if dy is None:
        dy = problem.u.new_zeros(()).expand(*problem.u.shape[:2], len(problem.C))
    inputs, key = (*problem[:6], *saved, dy, dh), ("ssm_scan_backward", *problem[6:])
    if not (results := replay.replay(inputs, key)):
        if _choose(problem) == "cpu":
            from deltaflux.ops.ssm_scan.cpu import passes

            return passes.backward(problem, saved[0], dy, dh)
        from deltaflux.ops.ssm_scan.portable import plan

        launches, results = plan.backward(problem, saved[0], (dy, dh), _machine(dy.device))
        replay.run_and_record(launches, inputs, key, results)
    *matrices, shares, state = results
    if problem.step is not None:
        matrices.append(shares.sum().to(problem.step.dtype).view(problem.step.shape))
    return matrices if state is None else [*matrices, state]


OPERATION = Operation(
    name="ssm_scan",
    schema="Tensor u, Tensor A, Tensor B, Tensor C, Tensor? step, Tensor? initial_state, float delta_t, str? backend",
    results=2,
    problem=Problem,
    check=check,
    uses_kernel=lambda problem: _choose(problem) != "torch",
    run=lambda inputs, options: _forward(inputs, options, saving=False),
    run_torch=generic.forward,
    run_backward=run_backward,
    new_saved=lambda problem: [problem.new_states()],
    run_saving=run_saving,
)
