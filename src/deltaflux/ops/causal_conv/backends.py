"""Run the convolution on real tensors: validate, choose a back end, and launch."""

import importlib
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from deltaflux.ops.causal_conv import generic
from deltaflux.ops.causal_conv.problem import Problem, Update, check, check_update
from deltaflux.runtime import dispatch, replay
from deltaflux.runtime.devices import describe_gpu
from deltaflux.runtime.operation import Fields, Operation, Results
from deltaflux.runtime.sequences import check_offsets, check_slots

_PACKAGES = {"triton": "portable", "cpu": "cpu"}


def _kernel_limit(problem: Problem | Update) -> str | None:
    if torch.float64 in (problem.x.dtype, getattr(problem.state, "dtype", None)):
        return "it takes float32, float16 and bfloat16, got torch.float64"
    width, history = problem.weight.shape[1], 0 if problem.state is None else problem.state.shape[2]
    if width > 8 or history > 64:
        return f"it takes W up to 8 and L up to 64, got W = {width} and L = {history}"
    if problem.x.dim() == 3 and problem.x.shape[1] > 2**31 - 2**12:
        return f"it takes T below 2^31, got {problem.x.shape[1]}"
    return None


def _choose(problem: Problem | Update) -> str:
    limits = {"triton": _kernel_limit, "cpu": _kernel_limit, "torch": lambda problem: None}
    return dispatch.choose(limits, problem, problem.x.device, problem.backend)


def uses_kernel(problem: Problem | Update) -> bool:
    """With no tokens or no sequences there is nothing to launch."""
    return _choose(problem) != "torch" and problem.x.numel() > 0 and problem.sequences > 0


def _kernels(problem: Problem | Update, direction: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_PACKAGES[_choose(problem)]}.{direction}")


def _check_index_values(problem: Problem | Update) -> None:
    if isinstance(problem, Update):
        if problem.state_indices is not None:
            check_slots(problem.state_indices, len(problem.state))
    elif problem.cu_seqlens is not None:
        check_offsets(problem.cu_seqlens, problem.x.shape[1], single=False)


def _launch(problem: Problem | Update, inputs: Fields, options: Fields, outputs: tuple[Tensor, Tensor | None]) -> None:
    launches = _kernels(problem, "forward").plan(problem, *outputs)
    if problem.x.is_cpu and problem.backend == "triton" and inputs[-1] is not None:
        _check_index_values(problem)  # Triton's interpreter has no device assertions, so every call needs this.
        replay.run_once(launches, problem.x)
    else:
        replay.run_and_record(launches, inputs, options, outputs)


def run_torch(problem: Problem) -> tuple[Tensor, Tensor | None]:
    _check_index_values(problem)
    return generic.forward(problem)


def run(inputs: Fields, options: Fields) -> tuple[Tensor, Tensor | None]:
    if results := replay.replay(inputs, options):
        return results  # type: ignore[no-any-return]
    problem = check(Problem(*inputs, *options))
    if not uses_kernel(problem):
        return run_torch(problem)
    outputs = problem.new_outputs()
    _launch(problem, inputs, options, outputs)
    return outputs


def update(inputs: Fields, options: Fields) -> Tensor:
    key = ("causal_conv1d_update", options)
    if results := replay.replay(inputs, key):
        return results[0]  # type: ignore[no-any-return]
    problem = check_update(Update(*inputs, *options))
    if not uses_kernel(problem):
        _check_index_values(problem)
        return generic.update(problem)
    y = problem.x.new_empty(problem.x.shape)
    _launch(problem, inputs, key, (y, None))
    return y


def run_backward(problem: Problem, saved: Sequence[Tensor], upstream: Results) -> list[Tensor]:
    dy, dfinal = upstream
    inputs, key = (*problem[:5], dy, dfinal), ("causal_conv1d_backward", problem[5:])
    if not (gradients := replay.replay(inputs, key)):
        gradients = problem.new_gradients()
        dy = problem.x.new_zeros(problem.x.shape) if dy is None else dy
        launches = _kernels(problem, "backward").plan(problem, dy, dfinal, gradients, describe_gpu(dy.device))
        replay.run_and_record(launches, inputs, key, gradients)
    return [x for x in gradients if x is not None]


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
    run_backward=run_backward,
    axes="x=b.h weight=h. bias=h state=bh. cu_seqlens=. -> b.h bh.",
)
