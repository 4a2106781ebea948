"""What the tests of drafts share: small trees, and the float64 results of a token and those that it builds on."""

from itertools import accumulate

import pytest
import torch

from cases import DEVICE
from deltaflux.runtime.dispatch import why_unusable

TREES = [[7, 0, 0, 1, 2], [-1, -1, 1, 0, 3], [-1, 0, 1, 2, 1], [-1, 0, 0, 0, 0]]
"""The first column is ignored."""


@pytest.fixture(params=["torch", "cpu", "triton"])
def backend(request):
    if reason := why_unusable(request.param, DEVICE):
        pytest.skip(reason)
    return request.param


def indices(x, dtype=torch.int32):
    """As a strided view, like a part of an engine's table."""
    if x is None:
        return None
    x = torch.tensor(x, dtype=dtype, device=DEVICE)
    return torch.stack([x, x], 1)[:, 1]


def offsets_of(lengths):
    return (0, *accumulate(lengths))


def exact_steps(advance, state, start, length, parents):
    """The outputs of a sequence's tokens, and its states before the first and after each."""
    outputs, states = [], [state]
    for t in range(length):
        o, state = advance(states[(parents[t] if parents and t else t - 1) + 1], start + t)
        outputs.append(o), states.append(state)
    return outputs, states
