"""Choose a back end for a call, or say why it cannot take it."""

import functools
import importlib.util
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Problem = TypeVar("Problem")

BACKENDS = ("hopper", "triton", "cpu", "torch")
"""Every name that `backend=` knows, fastest first."""

_OLDEST_TRITON = (3, 6)
_PROCESS = os.getpid()


def cpu_threads() -> int:
    """PyTorch's number of threads, or one in a forked process: OpenMP would wait there for its parent's threads."""
    return torch.get_num_threads() if os.getpid() == _PROCESS else 1


def is_traced(x: object) -> bool:
    """Whether a call must go through its registered operator. Others skip it: it costs more than a short kernel."""
    tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    return tracing or type(x) is not Tensor or x.is_meta


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a transform of `torch.func` is active. Kernels cannot follow either."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def needs_gradients(tensors: Sequence[object]) -> bool:
    """Transforms count too: a kernel would drop a tangent without a word."""
    return is_transformed() or (
        torch.is_grad_enabled() and any([x.requires_grad for x in tensors if x is not None and isinstance(x, Tensor)])
    )


def check_backend(backend: object) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKENDS))}, got {backend!r}")


def float64_limit(*dtypes: torch.dtype | None) -> str | None:
    """The reason for a kernel to decline these dtypes, or None."""
    return "it takes float32, float16 and bfloat16, got torch.float64" if torch.float64 in dtypes else None


def choose(
    limits: Mapping[str, Callable[[Problem], str | None]], problem: Problem, device: torch.device, backend: str | None
) -> str:
    """Return `backend` if it accepts the problem, or with None the fastest that does.

    `limits` has, for each back end of the operation, a function that gives its reason to decline or None.
    """
    reason = None
    for name in BACKENDS if backend is None else (backend,):
        if name not in limits:
            reason = "this operation does not have it"
        elif name != "torch" and is_transformed():
            reason = "it does not run under forward-mode differentiation or a transform of torch.func"
        elif backend is None and name == "triton" and device.type != "cuda":
            continue  # Triton's interpreter is for debugging, so it runs only when asked for.
        elif (reason := why_unusable(name, device) or limits[name](problem)) is None:
            return name
    raise ValueError(f"backend={backend!r} cannot run this call: {reason}")


@functools.cache
def why_unusable(backend: str, device: torch.device) -> str | None:
    """Why a back end cannot run anything on this device, or None."""
    if backend == "torch":
        return None
    if backend == "cpu":
        if device.type != "cpu":
            return f"it needs tensors on the CPU, got {device}"
        return None if importlib.util.find_spec("numba") else "Numba is not installed"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST_TRITON:
        return f"it needs Triton 3.6 or newer, got {triton.__version__}"
    if triton.knobs.runtime.interpret:
        return None if backend == "triton" else "Gluon kernels do not run under TRITON_INTERPRET=1"
    if device.type != "cuda":
        return f"it needs tensors on a GPU, got {device}"
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if backend == "hopper" and (torch.version.hip or capability != (9, 0)):
        return f"it needs an NVIDIA GPU of compute capability 9.0, got {name}"
    if not torch.version.hip and capability < (8, 0):
        return f"it needs compute capability 8.0 or newer, got {name}"
    return None
