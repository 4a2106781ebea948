from collections.abc import Iterator

import torch

from deltaflux.ops.ssm_scan.portable import plan
from deltaflux.ops.ssm_scan.portable.config import Machine
from deltaflux.ops.ssm_scan.problem import Problem
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    """Every kernel with its largest tiles, and the sweep that holds whole states."""
    machine = Machine(gpu, hopper=target == "sm_90a")
    for size in (1024, 64):
        u, A, state = torch.zeros(2, 100, size), torch.zeros(size, size), torch.zeros(2, size)
        problem = Problem(u, A, A, A, torch.zeros(()), state, 0.0, "triton")
        backward, _ = plan.backward(problem, problem.new_states(), (u, state), machine)
        token = plan.token(problem, problem.new_outputs(), machine)
        yield from [*backward[:7], token[0]] if size > 64 else backward[3:4]
