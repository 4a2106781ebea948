"""Run the convolution on real tensors: validate, choose a back end, and launch."""

from torch import Tensor

from deltaflux.ops.causal_conv import generic
from deltaflux.ops.causal_conv.problem import Problem, Update, check, check_update
from deltaflux.runtime import dispatch
from deltaflux.runtime.operation import Fields, Operation
from deltaflux.runtime.sequences import check_offsets, check_slots


def uses_kernel(problem: Problem | Update) -> bool:
    return dispatch.choose({"torch": lambda problem: None}, problem, problem.x.device, problem.backend) != "torch"


def run_torch(problem: Problem) -> tuple[Tensor, Tensor | None]:
    if problem.cu_seqlens is not None:
        check_offsets(problem.cu_seqlens, problem.x.shape[1], single=False)
    return generic.forward(problem)


def run(inputs: Fields, options: Fields) -> tuple[Tensor, Tensor | None]:
    return run_torch(check(Problem(*inputs, *options)))


def update(inputs: Fields, options: Fields) -> Tensor:
    problem = check_update(Update(*inputs, *options))
    if problem.state_indices is not None:
        check_slots(problem.state_indices, len(problem.state))
    return generic.update(problem)


OPERATION = Operation(
    name="causal_conv1d",
    schema="Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, str? activation, "
    "bool output_final_state, str? backend",
    results=2,
    problem=Problem,
    check=check,
    uses_kernel=uses_kernel,
    run=run,
    run_torch=run_torch,
)
