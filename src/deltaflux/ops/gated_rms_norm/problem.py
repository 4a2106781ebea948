"""The arguments of the gated norm, and their validation."""

from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.runtime.checks import FLOATS, check_shape, check_tensor
from deltaflux.runtime.dispatch import check_backend
from deltaflux.runtime.rows import as_rows


class Problem(NamedTuple):
    x: Tensor
    gate: Tensor
    weight: Tensor | None
    eps: float
    activation: str
    backend: str | None

    def new_outputs(self) -> tuple[Tensor]:
        return (self.x.new_empty(self.x.shape),)

    def new_gradients(self) -> list[Tensor | None]:
        return [x if x is None else x.new_empty(x.shape) for x in (self.x, self.gate, self.weight)]


def check(problem: Problem) -> Problem:
    check_backend(problem.backend)
    if problem.activation not in ("silu", "swish", "sigmoid"):
        raise ValueError(f"activation must be 'silu', 'swish' or 'sigmoid', got {problem.activation!r}")
    if not isinstance(problem.eps, (float, torch.SymFloat, Real)):
        raise TypeError(f"eps must be a number, got {type(problem.eps).__name__}")
    if not problem.eps >= 0:
        raise ValueError(f"eps must not be negative, got {problem.eps}")
    x = check_tensor("x", problem.x, FLOATS)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have shape [..., V] with a positive V, got {list(x.shape)}")
    check_shape("gate", check_tensor("gate", problem.gate, FLOATS, x.device), "[..., V]", tuple(x.shape))
    if problem.weight is not None:
        check_shape("weight", check_tensor("weight", problem.weight, FLOATS, x.device), "[V]", (x.shape[-1],))
    return problem


def as_heads(x: Tensor) -> tuple[Tensor, Tensor]:
    """`as_rows` for [tokens, heads, V]."""
    return as_rows(x, x.shape[-2] if x.dim() > 1 else 1, x.shape[-1])
