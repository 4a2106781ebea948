"""What a job of the benchmark consists of."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.bench.accuracy import TOLERANCE
from deltaflux.bench.timing import Call

Inputs = dict[str, Any]
Problems = dict[str, Callable[[torch.dtype, torch.device], Inputs]]


def with_keywords(function: Callable[..., Any], inputs: Inputs) -> Call:
    return partial(function, **inputs)


class Job(NamedTuple):
    function: Callable[..., Any]  # Ours, which takes `backend`.
    problems: Callable[[bool], Problems]  # For a GPU, or a CPU.
    # A peer that `peers.PACKAGES` does not name is a baseline in plain PyTorch, which is always timed.
    peers: Mapping[str, Callable[[Inputs], Call]]
    checker: Callable[[Inputs], Callable[[Any], float]]  # From inputs not yet used, to the error of a first result.
    bind: Callable[[Callable[..., Any], Inputs], Call] = with_keywords  # Makes our timed call.
    tolerance: Mapping[torch.dtype, float] = TOLERANCE
    dtype: torch.dtype | None = None  # The default, if not the device's usual one.
    shares_check: bool = False  # The check reads nothing but the result, so one serves every library.
    plot: Callable[[Any, Mapping[str, float]], None] | None = None  # Draws the problems' leads on Matplotlib's axes.


def training_step(function: Callable[..., Any], inputs: Inputs, names: Sequence[str], upstream: Tensor) -> Call:
    """A call that returns the function's first result and then the gradients of the named inputs."""

    def step() -> tuple[Tensor, ...]:
        leaves = {name: inputs[name].detach().requires_grad_() for name in names}
        results = function(**inputs | leaves)
        output = results if isinstance(results, Tensor) else results[0]
        return output.detach(), *torch.autograd.grad(output, [*leaves.values()], upstream)

    return step
