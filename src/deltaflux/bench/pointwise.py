"""Jobs for operations whose result is shaped like their input `x`, and whose error is measured over whole tensors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux.bench.accuracy import worst_error
from deltaflux.bench.job import Inputs, Job, Problems, training_step, with_keywords
from deltaflux.bench.timing import Call

Function = Callable[..., Any]


def _train(function: Function, inputs: Inputs) -> Call:
    x, names = inputs["x"], [name for name, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()]
    upstream = torch.randn(x.shape, generator=torch.Generator(x.device).manual_seed(1), device=x.device)
    return training_step(function, inputs, names, upstream.bfloat16().to(x.dtype))  # The same values in every dtype.


def forward_and_training(
    name: str, ours: Function, definition: Function, peers: Mapping[str, Function], problems: Callable[[bool], Problems]
) -> dict[str, Job]:
    """The jobs `name` and `name`-train. Every function takes our keyword arguments."""

    def job(bind: Callable[[Function, Inputs], Call]) -> Job:
        def checker(inputs: Inputs) -> Callable[[Any], float]:
            wide = {key: x.double() for key, x in inputs.items() if isinstance(x, Tensor) and x.is_floating_point()}
            return partial(worst_error, expected=bind(definition, inputs | wide)())

        return Job(ours, problems, {peer: partial(bind, function) for peer, function in peers.items()}, checker, bind)

    return {name: job(with_keywords), f"{name}-train": job(_train)}
