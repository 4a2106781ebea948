"""What each back end of the gated delta rule accepts, and running the one chosen. Kernels load on first use."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import generic
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime import dispatch, replay
from deltaflux.runtime.devices import describe_gpu
from deltaflux.runtime.sequences import check_offsets


def _triton_limit(problem: Problem) -> str | None:
    if problem.needs_gradients:
        return "it has no backward pass, and an input needs gradients"
    if problem.v.dtype == torch.float64:
        return "it takes float32, float16 and bfloat16, got torch.float64"
    if problem.k.shape[3] > 256:
        return f"it takes K up to 256, got {problem.k.shape[3]}"
    if problem.k.shape[1] > 2**31 - 256:
        return f"it takes T below 2^31, got {problem.k.shape[1]}"
    return None


def _hopper_limit(problem: Problem) -> str | None:
    keys, values = problem.k.shape[3], problem.v.shape[3]
    if problem.v.element_size() != 2:
        return f"it takes float16 and bfloat16, got {problem.v.dtype}"
    # Shorter keys are so alike that chunks of 64 tokens come close to the error limit of bfloat16.
    if not 32 <= keys <= 128 or keys % 8 or values % 8:
        return f"it takes K from 32 to 128, with K and V multiples of 8, got K = {keys} and V = {values}"
    return _triton_limit(problem)


LIMITS: dict[str, Callable[[Problem], str | None]] = {
    "hopper": _hopper_limit,
    "triton": _triton_limit,
    "torch": lambda problem: None,
}
_PACKAGES = {"hopper": "hopper", "triton": "portable"}


def choose(problem: Problem, backend: str | None) -> str:
    return dispatch.choose(LIMITS, problem, problem.q.device, backend)


@functools.cache
def kernels(backend: str) -> ModuleType:
    """The module whose `plan` gives a GPU back end's launches."""
    return importlib.import_module(f"{__package__}.{_PACKAGES[backend]}.chunk_forward")


def chunk_forward(problem: Problem, backend: str | None) -> tuple[Tensor, Tensor | None]:
    backend = choose(problem, backend)
    tokens, cu_seqlens = problem.v.shape[1], problem.cu_seqlens
    # With no tokens or no sequences there is nothing to launch.
    use_torch = backend == "torch" or tokens == 0 or problem.sequences == 0
    # On a GPU, kernels check the offsets themselves.
    if cu_seqlens is not None and (use_torch or not cu_seqlens.is_cuda):
        check_offsets(cu_seqlens, tokens)
    if use_torch:
        return generic.chunk_forward(problem)

    inputs, outputs = (*problem.tensors, cu_seqlens), problem.new_outputs()
    key = replay.signature(inputs, (backend, problem[len(inputs) :]))
    if recording := replay.recordings.get(key):
        recording.run(inputs + outputs)
    else:
        launches = kernels(backend).plan(problem, *outputs, describe_gpu(problem.v.device))
        replay.run_and_record(key, launches, inputs + outputs, problem.v.get_device())
    return outputs
