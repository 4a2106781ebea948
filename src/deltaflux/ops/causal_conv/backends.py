"""Run the convolution on real tensors: validate, choose a back end, and launch."""

import importlib
from collections.abc import Sequence
from functools import partial
from types import ModuleType

from torch import Tensor

from deltaflux.ops.causal_conv import generic
from deltaflux.ops.causal_conv.problem import Problem, Update, as_rows, check, check_update
from deltaflux.ops.drafts import generic as drafts
from deltaflux.ops.drafts.problem import SCHEMA
from deltaflux.runtime import dispatch, replay
from deltaflux.runtime.devices import describe_gpu
from deltaflux.runtime.in_place import InPlace
from deltaflux.runtime.operation import Fields, Operation, Results
from deltaflux.runtime.sequences import check_offsets, check_slots

_PACKAGES = {"triton": "portable", "cpu": "cpu"}


def _kernel_limit(problem: Problem | Update) -> str | None:
    if reason := dispatch.float64_limit(problem.x.dtype, getattr(problem.state, "dtype", None)):
        return reason
    width, history = problem.weight.shape[1], 0 if problem.state is None else problem.state.shape[2]
    if width > 8 or history > 64:
        return f"it takes W up to 8 and L up to 64, got W = {width} and L = {history}"
    if (tokens := as_rows(problem, problem.x).shape[1]) > 2**31 - 2**12:
        return f"it takes T below 2^31, got {tokens}"
    return None


def _choose(problem: Problem) -> str:
    limits = {"triton": _kernel_limit, "cpu": _kernel_limit, "torch": lambda problem: None}
    return dispatch.choose(limits, problem, problem.x.device, problem.backend)


def uses_kernel(problem: Problem) -> bool:
    """With no tokens or no sequences there is nothing to launch."""
    return _choose(problem) != "torch" and problem.x.numel() > 0 and problem.sequences > 0


def _kernels(problem: Problem, direction: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{_PACKAGES[_choose(problem)]}.{direction}")


def _check_index_values(problem: Problem | Update) -> None:
    offsets, tokens = problem.cu_seqlens, as_rows(problem, problem.x).shape[1]
    if offsets is not None:
        check_offsets(offsets, tokens, single=False)
    if isinstance(problem, Update) and problem.slots is not None:
        check_slots(problem.slots, len(problem.state))
    if isinstance(problem, Update) and problem.drafting:
        drafts.check_values(problem.drafts, problem.bounds, offsets, tokens, problem.routes())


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
    launches = _kernels(problem, "forward").plan(problem, *outputs)
    replay.run_and_record(launches, inputs, options, outputs, partial(_check_index_values, problem))
    return outputs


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

UPDATE = InPlace(
    name="pooled_causal_conv1d_update",
    schema="Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, Tensor? cu_seqlens, Tensor? state_indices, "
    f"Tensor? write_indices, Tensor? fresh, {SCHEMA}, Tensor(b!) out, bool drafting, SymInt padding, str? activation, "
    "str? backend",
    problem=Update,
    check=check_update,
    check_values=_check_index_values,
    limit=lambda update, backend: _kernel_limit(update),
    is_empty=lambda update: update.x.numel() == 0 or update.sequences == 0,
    run_torch=generic.update,
    planners={"triton": f"{__package__}.portable.update:plan", "cpu": f"{__package__}.cpu.forward:plan_update"},
    like=0,
)
