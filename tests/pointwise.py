"""Checks for operations that compute in float32 and round once."""

import pytest
import torch

from cases import DEVICE, FP64
from deltaflux.runtime.dispatch import why_unusable


@pytest.fixture(params=["torch", "triton", "cpu"])
def backend(request):
    if reason := why_unusable(request.param, DEVICE):
        pytest.skip(reason)
    return request.param


def poison(monkeypatch, problem):
    """Outputs and gradients start as NaN, so that an element a kernel fails to write cannot pass."""
    for name in ("new_outputs", "new_gradients"):

        def poisoned(self, allocate=getattr(problem, name)):  # noqa: B008
            return tuple([x if x is None else x.fill_(torch.nan) for x in allocate(self)])

        monkeypatch.setattr(problem, name, poisoned)


def _is_float(x):
    return torch.is_tensor(x) and x.is_floating_point()


def exact(inputs):
    return {name: x.double() if _is_float(x) else x for name, x in inputs.items()}


def with_gradients(function, inputs):
    """The results that are not None, and then the gradient of each floating-point input."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if _is_float(x)}
    results = function(**inputs | leaves)
    results = [results] if torch.is_tensor(results) else [x for x in results if x is not None]
    generator = torch.Generator().manual_seed(1)
    upstream = [(torch.randint(-64, 65, x.shape, generator=generator) / 32).to(x) for x in results]  # Exact in 16 bits.
    loss = sum((x * weights).sum() for x, weights in zip(results, upstream, strict=True))
    loss = loss + sum(x.flatten()[:0].sum() for x in leaves.values())  # An unused input has a gradient of zeros.
    return [*(x.detach() for x in results), *torch.autograd.grad(loss, [*leaves.values()])]


def assert_rounded(actual, expected):
    """Each element is right to its dtype's last place, give or take float32 errors in terms of the largest size."""
    for x, y in zip(actual, expected, strict=True):
        largest = y.abs().max().item() if y.numel() else 0
        slack = (1e-13 if x.dtype == FP64 else 2e-6) * largest
        torch.testing.assert_close(x.double(), y, rtol=torch.finfo(x.dtype).eps, atol=slack)
