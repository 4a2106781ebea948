"""Run the gated norm on real tensors: validate, choose a back end, and launch."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from torch import Tensor

from deltaflux.ops.gated_rms_norm import generic
from deltaflux.ops.gated_rms_norm.problem import Problem, check
from deltaflux.runtime import dispatch, replay
from deltaflux.runtime.devices import describe_gpu
from deltaflux.runtime.operation import Fields, Operation, Results

_MODULES = {"triton": "portable", "cpu": "cpu"}


def _kernel_limit(problem: Problem) -> str | None:
    return dispatch.float64_limit(problem.x.dtype)


def _triton_limit(problem: Problem) -> str | None:
    rows, width = problem.x.shape[:-1].numel(), problem.x.shape[-1]
    if width > 8192 or rows > 2**30:
        return f"it takes V up to 8192 and 2^30 rows, got V = {width} and {rows} rows"
    return _kernel_limit(problem)


def _choose(problem: Problem) -> str:
    limits = {"triton": _triton_limit, "cpu": _kernel_limit, "torch": lambda problem: None}
    return dispatch.choose(limits, problem, problem.x.device, problem.backend)


def uses_kernel(problem: Problem) -> bool:
    return _choose(problem) != "torch" and problem.x.numel() > 0


def _kernels(problem: Problem) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_MODULES[_choose(problem)]}")


def run(inputs: Fields, options: Fields) -> tuple[Tensor]:
    if results := replay.replay(inputs, options):
        return results  # type: ignore[no-any-return]
    problem = check(Problem(*inputs, *options))
    if not uses_kernel(problem):
        return generic.forward(problem)
    outputs = problem.new_outputs()
    replay.run_and_record(_kernels(problem).plan(problem, *outputs), inputs, options, outputs)
    return outputs


def run_backward(problem: Problem, saved: Sequence[Tensor], upstream: Results) -> list[Tensor]:
    inputs, key = (*problem[:3], *upstream), ("gated_rms_norm_backward", problem[3:])
    if not (gradients := replay.replay(inputs, key)):
        gradients = problem.new_gradients()
        launches = _kernels(problem).plan_backward(problem, *upstream, gradients, describe_gpu(problem.x.device))
        replay.run_and_record(launches, inputs, key, gradients)
    return [x for x in gradients if x is not None]


OPERATION = Operation(
    name="gated_rms_norm",
    schema="Tensor x, Tensor gate, Tensor? weight, float eps, str activation, str? backend",
    results=1,
    problem=Problem,
    check=check,
    uses_kernel=uses_kernel,
    run=run,
    run_torch=generic.forward,
    run_backward=run_backward,
    axes="x=*. gate=*. weight=. -> *.",
)
