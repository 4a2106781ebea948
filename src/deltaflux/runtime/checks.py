"""Argument checks. Each message names the argument, what was expected and what came."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDICES = (torch.int32, torch.int64)


def check_tensor(name: str, x: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> Tensor:
    """Require a tensor of one of `dtypes`, on `device` if one is given."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, got {x.device}")
    return x


def check_rank(name: str, x: Tensor, axes: str, rank: int) -> None:
    """Require the number of dimensions of `axes`, such as "[B, T, H]"."""
    if x.dim() != rank:
        raise ValueError(f"{name} must have shape {axes}, got {list(x.shape)}")


def check_shape(name: str, x: Tensor, axes: str, shape: tuple[int, ...]) -> None:
    """Require `shape`, whose dimensions `axes` names."""
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {axes} = {list(shape)}, got {list(x.shape)}")


def check_packing(cu_seqlens: object, x: Tensor) -> None:
    """Require offsets for sequences that are packed into the one row of x."""
    offsets = check_tensor("cu_seqlens", cu_seqlens, INDICES, x.device)
    if offsets.dim() != 1 or offsets.shape[0] == 0:
        raise ValueError(f"cu_seqlens must have shape [N + 1], got {list(offsets.shape)}")
    if x.shape[0] != 1:
        raise ValueError(f"cu_seqlens describes sequences packed into B = 1, got B = {x.shape[0]}")


def check_writable(name: str, x: Tensor) -> None:
    """Refuse a broadcast tensor, whose elements share memory."""
    if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise ValueError(f"{name} is written in place, so it cannot be broadcast, got strides {list(x.stride())}")
