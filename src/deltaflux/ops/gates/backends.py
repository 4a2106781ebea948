"""Run the gates on real tensors: validate, choose a back end, and launch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.gates import generic
from deltaflux.runtime import dispatch, replay
from deltaflux.runtime.checks import FLOATS, check_shape, check_tensor
from deltaflux.runtime.operation import Fields, Operation, Results


class Problem(NamedTuple):
    """The public arguments."""

    a: Tensor
    b: Tensor
    A_log: Tensor
    dt_bias: Tensor | None
    g_dtype: torch.dtype | None
    backend: str | None

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        return self.a.new_empty(self.a.shape, dtype=self.g_dtype), self.b.new_empty(self.b.shape)


def check(problem: Problem) -> Problem:
    dispatch.check_backend(problem.backend)
    if problem.g_dtype is not None and problem.g_dtype not in FLOATS:
        raise TypeError(f"g_dtype must be a floating-point dtype or None, got {problem.g_dtype}")
    a = check_tensor("a", problem.a, FLOATS)
    if a.dim() == 0:
        raise ValueError("a must have shape [..., HV], got []")
    check_shape("b", check_tensor("b", problem.b, FLOATS, a.device), "[..., HV]", tuple(a.shape))
    check_shape("A_log", check_tensor("A_log", problem.A_log, FLOATS, a.device), "[HV]", (a.shape[-1],))
    if problem.dt_bias is not None:
        check_shape("dt_bias", check_tensor("dt_bias", problem.dt_bias, FLOATS, a.device), "[HV]", (a.shape[-1],))
    return problem


def _triton_limit(problem: Problem) -> str | None:
    return dispatch.float64_limit(problem.a.dtype, problem.b.dtype, problem.g_dtype)


def uses_kernel(problem: Problem) -> bool:
    limits = {"triton": _triton_limit, "torch": lambda problem: None}
    return dispatch.choose(limits, problem, problem.a.device, problem.backend) == "triton" and problem.a.numel() > 0


def run_torch(problem: Problem) -> tuple[Tensor, Tensor]:
    return generic.forward(*problem[:4], problem.g_dtype or problem.a.dtype)


def run(inputs: Fields, options: Fields) -> tuple[Tensor, Tensor]:
    if results := replay.replay(inputs, options):
        return results  # type: ignore[no-any-return]
    problem = check(Problem(*inputs, *options))
    if not uses_kernel(problem):
        return run_torch(problem)
    from deltaflux.ops.gates import portable

    outputs = problem.new_outputs()
    replay.run_and_record([portable.plan(*problem[:4], outputs)], inputs, options, outputs)
    return outputs


def run_backward(problem: Problem, saved: Sequence[Tensor], gradients: Results) -> list[Tensor]:
    """Dense gradients of a, b, A_log and, if there is one, dt_bias."""
    from deltaflux.ops.gates import portable

    a, b, parameters = problem.a, problem.b, [x for x in problem[2:4] if x is not None]
    outputs = a.new_empty(a.shape), b.new_empty(b.shape)
    sums = a.new_empty(portable.row_blocks(a), 2, a.shape[-1], dtype=torch.float32)
    grad_g, grad_beta = (torch.zeros_like(a) if x is None else x for x in gradients)
    backward = (grad_g, grad_beta, sums)
    replay.run_once([portable.plan(*problem[:4], outputs, backward)], a)
    return [*outputs, *(total.to(x.dtype, copy=True) for total, x in zip(sums.sum(0), parameters, strict=False))]


OPERATION = Operation(
    name="gated_delta_gates",
    schema="Tensor a, Tensor b, Tensor A_log, Tensor? dt_bias, ScalarType? g_dtype, str? backend",
    results=2,
    problem=Problem,
    check=check,
    uses_kernel=uses_kernel,
    run=run,
    run_torch=run_torch,
    run_backward=run_backward,
    axes="a=*h b=*h A_log=h dt_bias=h -> *h *h",
)
