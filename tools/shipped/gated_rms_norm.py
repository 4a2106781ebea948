from collections.abc import Iterator

import torch

from deltaflux.ops.gated_rms_norm import portable
from deltaflux.ops.gated_rms_norm.problem import Problem
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    for width, activation in ((192, "silu"), (8192, "sigmoid")):
        x = torch.zeros(3, 2, width, dtype=torch.bfloat16)
        problem = Problem(x, x, torch.zeros(width), 1e-6, activation, None)
        yield from portable.plan(problem, x)
        yield from portable.plan_backward(problem, x, problem.new_gradients(), gpu)
