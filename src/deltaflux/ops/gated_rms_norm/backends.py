"""Run the gated norm on real tensors: validate, choose a back end, and launch."""

from torch import Tensor

from deltaflux.ops.gated_rms_norm import generic
from deltaflux.ops.gated_rms_norm.problem import Problem, check
from deltaflux.runtime import dispatch
from deltaflux.runtime.operation import Fields, Operation


def uses_kernel(problem: Problem) -> bool:
    return dispatch.choose({"torch": lambda problem: None}, problem, problem.x.device, problem.backend) != "torch"


def run(inputs: Fields, options: Fields) -> tuple[Tensor]:
    return generic.forward(check(Problem(*inputs, *options)))


OPERATION = Operation(
    name="gated_rms_norm",
    schema="Tensor x, Tensor gate, Tensor? weight, float eps, str activation, str? backend",
    results=1,
    problem=Problem,
    check=check,
    uses_kernel=uses_kernel,
    run=run,
    run_torch=generic.forward,
)
