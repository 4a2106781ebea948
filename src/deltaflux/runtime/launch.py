"""Launch Triton and Gluon kernels through kept compiled kernels, which skips Triton's work on every call.

A kept kernel is found by its constants and the dtypes of its arguments alone. So a kernel must list every integer,
and every pointer that may be unaligned, in `do_not_specialize`, and give each integer a type.
"""

import math
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.runtime.jit import JITCallable

_INTERPRET = triton.knobs.runtime.interpret
_kept: dict[tuple[Any, ...], Any] = {}


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)])


def source_key(function: Any) -> str:
    """Triton's hash of a function, taken after those of its callees.

    In Triton 3.6 it depends on which of them were hashed before, so a new process would miss the cache on disk.
    """
    if function.hash is None:
        names, scope = _names_in(function.fn.__code__), function.__globals__
        modules = [vars(x) for x in map(scope.get, names) if isinstance(x, ModuleType)]
        for callee in (place.get(name) for place in (scope, *modules) for name in names):
            if isinstance(callee, JITCallable) and callee is not function:
                source_key(callee)
    return str(function.cache_key)


class Launch(NamedTuple):
    """One kernel call, described in full so that it can also be compiled without a GPU."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]  # A descriptor among them has `base`, and `over` to make it for another tensor.
    constants: tuple[Any, ...]
    warps: int
    stages: int = 1
    asserts: bool = False
    dependent: bool = False  # Hopper: it may start before the last kernel ends, and calls `gdc_wait` itself.
    paired: bool = False  # Hopper: neighbouring programs take the two SMs that share an instruction cache.
    scratch: tuple[Tensor, ...] = ()  # Uninitialised tensors that this launch is the first to use.
    registers: int | None = None  # NVIDIA: the most of a thread, so that more programs fit a processor.
    fused: bool = True  # If not, only `tl.fma` fuses, so the same source rounds alike in every kernel.

    def compile(self) -> Any:
        """Compile for the active Triton target."""
        source_key(self.kernel)
        return self.kernel.warmup(
            *self.arguments,
            *self.constants,
            grid=(self.programs,),
            num_warps=self.warps,
            num_stages=self.stages,
            debug=self.asserts,
            sanitize_overflow=False,
            enable_fp_fusion=self.fused,
            **({"launch_pdl": True} if self.dependent else {}),
            **({"maxnreg": self.registers} if self.registers else {}),
        )

    def starter(self, device: torch.device) -> Callable[[Sequence[Any]], None]:
        """A function that enqueues the kernel on the current stream, once `device` is the current device.

        It takes the arguments and then the constants. On a GPU, an address may stand for a tensor.
        """
        programs = self.programs  # The function must not keep `self`, which holds tensors.
        if _INTERPRET:
            interpreted = self.kernel[(programs,)]
            return lambda arguments: interpreted(*arguments)
        dtypes = [getattr(x, "dtype", x is None) for x in self.arguments]
        settings = (self.warps, self.stages, self.dependent, self.registers, self.fused)
        key = (self.kernel.fn, device, self.constants, *settings, *dtypes)
        if key not in _kept:
            with torch.cuda.device(device):
                compiled = self.compile()
                _kept[key] = compiled, compiled.run  # Asking for `run` loads it on the current device.
        compiled, run = _kept[key]
        function, metadata = compiled.function, compiled.packed_metadata
        if self.paired and programs % 2 == 0:  # As clusters of two, which the kernel itself need not know of.
            programs, metadata = programs // 2, (metadata[0], 2, *metadata[2:])
        stream, index = triton.runtime.driver.active.get_current_stream, device.index
        # This is the call that `compiled[grid]` makes in Triton 3.6 to 3.9, less the profiler's hooks.
        return lambda arguments: run(programs, 1, 1, stream(index), function, metadata, None, None, None, *arguments)


def is_aligned(x: Tensor) -> bool:
    """Whether every row along the last dimension is dense and starts on 16 bytes."""
    *outer, inner = x.stride()
    return inner == 1 and x.data_ptr() % 16 == 0 and math.gcd(*outer) * x.element_size() % 16 == 0


def dense_and_aligned(x: Tensor | None) -> Tensor | None:
    """x itself if it is contiguous and starts on 16 bytes, and otherwise a copy that does."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def with_aligned_rows(x: Tensor, multiple: int) -> tuple[Tensor, int, int, int]:
    """A [B, T, H, D] tensor as kernels read it, and its three outer strides.

    Rows are dense, the first starts on 16 bytes, and the strides are positive multiples of `multiple`, which
    divides D. Slices of a packed projection pass as they are; any other layout is copied.
    """
    batch, token, head, column = x.stride()
    if column != 1 or (batch | token | head) % multiple or not (batch and token and head) or x.data_ptr() % 16:
        x = x.clone(memory_format=torch.contiguous_format)
        batch, token, head, _ = x.stride()
    return x, batch, token, head
