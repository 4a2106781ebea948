"""Launch Triton and Gluon kernels through kept compiled kernels, which skips Triton's work on every call.

A kept kernel is found by its constants and the dtypes of its arguments alone. So a kernel must list every integer,
and every pointer that may be unaligned, in `do_not_specialize`, and give each integer a type.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

_INTERPRET = triton.knobs.runtime.interpret
_kept: dict[tuple[Any, ...], Any] = {}


class Launch(NamedTuple):
    """One kernel call, described in full so that it can also be compiled without a GPU."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...]
    warps: int
    alternatives: Sequence[tuple[Any, ...]] = ()  # Constants that other sizes select, to be compiled along with these.
    stages: int = 1
    asserts: bool = False
    dependent: bool = False  # Hopper: it may start before the last kernel ends, and calls `gdc_wait` itself.

    def compile(self) -> Any:
        """Compile for the active Triton target."""
        return self.kernel.warmup(
            *self.arguments,
            *self.constants,
            grid=(self.programs,),
            num_warps=self.warps,
            num_stages=self.stages,
            debug=self.asserts,
            sanitize_overflow=False,
            enable_fp_fusion=True,
            **({"launch_pdl": True} if self.dependent else {}),
        )

    def starter(self, device: int) -> Any:
        """A function of the arguments and constants that enqueues the kernel, once `device` is the current one."""
        if _INTERPRET:
            return self.kernel[(self.programs,)]
        dtypes = [getattr(x, "dtype", x is None) for x in self.arguments]
        key = (self.kernel.fn, device, self.warps, self.stages, self.dependent, *dtypes)
        if (key, self.constants) not in _kept:
            with torch.cuda.device(device):
                for constants in (*self.alternatives, self.constants):
                    compiled = self._replace(constants=constants).compile()
                    compiled[(1, 1, 1)]  # Choosing a grid loads it on this device.
                    _kept[key, constants] = compiled
        return _kept[key, self.constants][(self.programs, 1, 1)]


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
