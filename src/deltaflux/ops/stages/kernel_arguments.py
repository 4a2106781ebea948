"""What the kernels of the stages share on the host."""

from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.stages.problems import Problem, count_sequences
from deltaflux.runtime import guard
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch

VARYING = ("beta", "G", "initial_state", "cu_seqlens", "sequences", "tokens")
"""The arguments that a kept kernel must not be specialised on."""


def rows(x: Tensor) -> tuple[Tensor, int]:
    """A [B, T, H, D] tensor as kernels read it, and its pitch: the distance between tokens, which is a constant.

    Slices of a packed projection pass as they are. Any other layout is copied.
    """
    batch, tokens, heads, columns = x.shape
    if x.data_ptr() % 16 == 0:
        if x.is_contiguous():
            return x, heads * columns
        pitch = x.stride(1)
        sliced = x.stride()[2:] == (columns, 1) and (batch == 1 or x.stride(0) == tokens * pitch)
        if sliced and tokens > 1 and pitch < 2**24 and pitch * x.element_size() % 16 == 0:
            return x, pitch
    return x.clone(memory_format=torch.contiguous_format), heads * columns


def packing(problem: Problem) -> tuple[Any, int, int]:
    """The arguments cu_seqlens, sequences and tokens."""
    x, offsets = problem[0], problem.cu_seqlens
    return offsets if offsets is None else offsets.contiguous(), count_sequences(x, offsets), x.shape[1]


def guarded(launch: Launch, problem: Problem, *outputs: Tensor) -> list[Launch]:
    """A launch, after those that check packed offsets and clear the rows of its outputs that are in no sequence."""
    return [*(step for x in outputs for step in guard.plan(problem.cu_seqlens, x, overlap=False)), launch]


def choose_precision(gpu: Gpu, tf32: bool, *operands: Tensor) -> str:
    """As `device.products` names it. Only some AMD GPUs have TF32, and all of them have float32 products."""
    dtypes = {x.dtype for x in operands}
    if dtypes == {torch.bfloat16}:
        return "bf16"
    return "ieee" if gpu.amd else "split" if torch.float32 in dtypes and not tf32 else "tf32"


def padded(size: int, least: int = 16) -> int:
    """The next power of two."""
    return max(least, 1 << (size - 1).bit_length())
