"""Gradients inside a registered operator, where autograd is off, by running the `torch` back end again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def recompute_gradients(
    forward: Callable[..., tuple[Tensor, ...]], inputs: Sequence[Tensor | None], output_gradients: tuple[Tensor, ...]
) -> list[Tensor]:
    """The dense gradient of each input that is not None."""

    def of_given(*given: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(given)
        return forward(*[None if x is None else next(remaining) for x in inputs])

    pullback: Any = torch.func.vjp(of_given, *[x for x in inputs if x is not None])[1]
    return [x.clone(memory_format=torch.contiguous_format) for x in pullback(output_gradients)]
