"""Affine maps of the state, S -> S M + N, each stored as N [V, K] above M [K, K].

They are composed in float64, because products in float32 would follow autocast and PyTorch's TF32 setting.
"""

import torch
from torch import Tensor


def accumulate(steps: Tensor, matrices: Tensor) -> Tensor:
    """From each N and M along the first axis, the maps of the first one, the first two, and so on."""
    count, *chains, values, keys = steps.shape
    maps = steps.new_zeros(count, *chains, values + keys, keys, dtype=torch.float64)
    maps[..., :values, :] = steps
    maps[0, ..., values:, :] = matrices[0]
    later = matrices[1:].to(torch.float64, memory_format=torch.contiguous_format)
    flat = maps.flatten(1, -3).unbind()
    for before, after, matrix in zip(flat, flat[1:], later.flatten(1, -3).unbind(), strict=False):
        after.baddbmm_(before, matrix)
    return maps


def apply(maps: Tensor, state: Tensor | None) -> Tensor:
    """Each of the maps on one state, for which None is zero."""
    values = maps.shape[-2] - maps.shape[-1]
    steps, matrices = maps[..., :values, :], maps[..., values:, :]
    return steps if state is None else (state.double() @ matrices).add_(steps)
