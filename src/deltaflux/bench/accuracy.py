"""The accuracy that every back end promises, and how it is measured."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 6e-3}
"""For outputs and states, by the dtype of q, k and v."""
GRADIENT_TOLERANCE = {
    torch.float64: (1e-10, 1e-10),
    torch.float32: (5e-5, 2e-4),
    torch.float16: (4e-3, 1e-2),
    torch.bfloat16: (8e-3, 2e-2),
}
"""For the gradients of q, k, v and the state, and for those of the gates and their parameters."""


def relative_error(actual: Tensor, expected: Tensor, head_axis: int) -> float:
    """The worst head's relative L2 error, or NaN if a value is not finite.

    An error under 1e-6 of the largest head's norm is measured against that norm, whatever its own head's size.
    """
    if expected.numel() == 0:
        return 0.0
    error, size = (
        x.movedim(head_axis, 0).reshape(x.shape[head_axis], -1).norm(dim=1) for x in (actual - expected, expected)
    )
    relative = torch.where(error > 1e-6 * size.max(), error / size, error / size.max().clamp(min=1e-300))
    return relative.max().item() if error.isfinite().all() else float("nan")


def worst(errors: Iterable[float]) -> float:
    """The largest, or NaN if there is one, which Python's `max` may pass over."""
    return torch.tensor([*errors], dtype=torch.float64).max().item()


def worst_error(actual: Any, expected: Any) -> float:
    """Each is a tensor, or a sequence of tensors and None. A tensor's error is taken over the whole of it."""
    given, exact = ([x] if isinstance(x, Tensor) else [y for y in x if y is not None] for x in (actual, expected))
    return worst(relative_error(x[None], y[None], head_axis=0) for x, y in zip(given, exact, strict=True))


def result_error(actual: tuple[Tensor, Tensor | None], expected: tuple[Tensor, Tensor | None]) -> float:
    """The worse of the errors of an output [B, T, HV, V] and a final state [N, HV, ., .], against float64 ones."""
    pairs = zip(actual, expected, (2, 1), strict=True)
    return worst(relative_error(a, e, axis) for a, e, axis in pairs if a is not None and e is not None)
