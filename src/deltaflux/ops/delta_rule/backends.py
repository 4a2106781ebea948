"""Run a call of the gated delta rule on real tensors: validate, choose a back end, plan and launch."""

import functools
import importlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from operator import methodcaller
from types import ModuleType
from typing import TYPE_CHECKING

from torch import Tensor

from deltaflux.ops.delta_rule import generic, generic_decode, generic_prefill
from deltaflux.ops.delta_rule.inputs import check, check_index_values
from deltaflux.ops.delta_rule.problem import TENSORS, Problem
from deltaflux.runtime import dispatch, replay
from deltaflux.runtime.devices import Gpu, describe_gpu
from deltaflux.runtime.operation import Fields, Results

if TYPE_CHECKING:
    from deltaflux.runtime.launch import Launch

_CHUNKED = {"hopper": "hopper.plan", "triton": "portable.scan"}
_RECURRENT = "portable.recurrent"

_compiled_kinds: set[tuple[object, ...]] = set()


def _dtype_limit(problem: Problem) -> str | None:
    return dispatch.float64_limit(problem.v.dtype)


def _triton_limit(problem: Problem) -> str | None:
    if reason := _dtype_limit(problem):
        return reason
    if problem.k.shape[3] > 256:
        return f"it takes K up to 256, got {problem.k.shape[3]}"
    if problem.k.shape[1] > 2**31 - 256:
        return f"it takes T below 2^31, got {problem.k.shape[1]}"
    return None


def _hopper_limit(problem: Problem) -> str | None:
    keys, values = problem.k.shape[3], problem.v.shape[3]
    if not problem.chunked:
        return "it has only the chunked form"
    if problem.v.element_size() != 2:
        return f"it takes float16 and bfloat16, got {problem.v.dtype}"
    # Shorter keys are so alike that chunks of 64 tokens come close to the error limit of bfloat16.
    if not 32 <= keys <= 128 or keys % 8 or values % 8:
        return f"it takes K from 32 to 128, with K and V multiples of 8, got K = {keys} and V = {values}"
    return _triton_limit(problem)


LIMITS: dict[str, Callable[[Problem], str | None]] = {
    "hopper": _hopper_limit,
    "triton": _triton_limit,
    "cpu": _dtype_limit,
    "torch": lambda problem: None,
}


def choose(problem: Problem) -> str:
    return dispatch.choose(LIMITS, problem, problem.q.device, problem.backend)


def uses_kernel(problem: Problem) -> bool:
    """With no tokens or no sequences there is nothing to launch."""
    return choose(problem) != "torch" and problem.v.shape[1] > 0 and problem.sequences > 0


@functools.cache
def kernels(name: str) -> ModuleType:
    """A module of kernels, loaded on first use."""
    return importlib.import_module(f"{__package__}.{name}")


def recurrent_tokens(problem: Problem, backend: str) -> int:
    """Up to this T, going token by token is faster than the back end's chunks. Measured on an H100."""
    return 4 if backend == "triton" and problem.v.element_size() == 2 else 11


def run_torch(problem: Problem) -> tuple[Tensor, Tensor | None]:
    check_index_values(problem)
    if not problem.in_place:
        return generic.chunk_forward(problem)
    return generic_prefill.prefill(problem) if problem.chunked else generic_decode.decode(problem), None


def plan(problem: Problem, backend: str, outputs: Results, gpu: Gpu, every: bool) -> list["Launch"]:
    """A call without gradients. With `every`, all that any length could launch."""
    long = _CHUNKED[backend] if problem.chunked else _RECURRENT
    # The two kernels round differently, and T counts a sequence's neighbours too.
    chunks_only = problem.backend == "hopper" or problem.batch_invariant or problem.checkpoint_tokens is not None
    short = long if chunks_only else _RECURRENT
    if every:
        return [launch for name in {short, long} for launch in kernels(name).plans(problem, *outputs, gpu)]
    name = short if problem.v.shape[1] <= recurrent_tokens(problem, backend) else long
    return kernels(name).plan(problem, *outputs, gpu)  # type: ignore[no-any-return]


def launch(
    problem: Problem, planner: Callable[[Gpu, bool], list["Launch"]], inputs: Fields, options: Fields, outputs: Results
) -> None:
    """Run GPU kernels. The first call of a kind compiles whatever another length or batch size could choose."""
    device = problem.v.device
    dtypes = [x if x is None else x.dtype for x in inputs]
    kind = (device, problem.k.shape[3], problem.v.shape[2:], *dtypes, *options[1:])
    if kind not in _compiled_kinds:
        with ThreadPoolExecutor() as threads:
            [*threads.map(methodcaller("starter", device), planner(describe_gpu(device), True))]
        _compiled_kinds.add(kind)
    launches = planner(describe_gpu(device), False)
    replay.run_and_record(launches, inputs, options, outputs, functools.partial(check_index_values, problem))


def run(inputs: Fields, options: Fields) -> tuple[Tensor, Tensor | None]:
    """`inputs` and `options` are those of `Problem.of`, which a replayed call never needs to build."""
    if results := replay.replay(inputs, options):
        return results  # type: ignore[no-any-return]

    problem = check(Problem.of(inputs, options))
    if not uses_kernel(problem):
        return run_torch(problem)
    backend, outputs = choose(problem), problem.new_outputs()
    if backend == "cpu":  # Its launches check offsets and slots themselves, so they can be replayed.
        replay.run_and_record(kernels("cpu.forward").plan(problem, *outputs), inputs, options, outputs)
    else:
        launch(problem, functools.partial(plan, problem, backend, outputs), inputs, options, outputs)
    return outputs


def prefill(inputs: Fields, options: Fields) -> tuple[Tensor, Tensor | None]:
    """`run`, for an `out` that may not suit the chunked kernels: they need a dense one, and use it as scratch."""
    out = inputs[TENSORS - 1]
    if isinstance(out, Tensor):
        storage = out.untyped_storage().data_ptr()
        shared = any([isinstance(x, Tensor) and x.untyped_storage().data_ptr() == storage for x in inputs[:5]])
        if shared or out.data_ptr() % 16 or not out.is_contiguous():
            check(Problem.of(inputs, options))
            return out.copy_(run((*inputs[: TENSORS - 1], None, *inputs[TENSORS:]), options)[0]), None
    return run(inputs, options)
