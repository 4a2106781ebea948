"""What each back end of the gated delta rule accepts, and running the one chosen. Kernels load on first use."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import generic
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime import dispatch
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
    if problem.v.shape[1] == 0 or problem.sequences == 0:
        backend = "torch"  # There is nothing to launch, and descriptors cannot be empty.
    # On a GPU the kernels check offsets themselves, in one launch.
    if problem.cu_seqlens is not None and (backend == "torch" or not problem.cu_seqlens.is_cuda):
        check_offsets(problem.cu_seqlens, problem.v.shape[1])
    if backend == "torch":
        return generic.chunk_forward(problem)
    o, final_state = problem.new_outputs()
    device = o.device
    for launch in kernels(backend).plan(problem, o, final_state, describe_gpu(device)):
        launch.run(device)
    return o, final_state
