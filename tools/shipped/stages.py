from collections.abc import Iterator

import torch

from deltaflux.ops.stages import problems
from deltaflux.ops.stages.hopper import states as hopper_states
from deltaflux.ops.stages.portable import kkt, output, solve, states, w_u
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    """Packed calls with both states: at a model's sizes. float32 is for the kernels that it takes most room in."""
    offsets, gate = torch.tensor([0, 100]), torch.zeros(1, 100, 4)
    calls = [(solve, problems.Solve(torch.zeros(1, 100, 4, 64), offsets, torch.float32, None))]
    for dtype in (torch.bfloat16, torch.float32):
        k, w, v = (torch.zeros(1, 100, heads, 128, dtype=dtype) for heads in (2, 4, 4))
        h = torch.zeros(1, 2, 4, 128, 128, dtype=dtype)
        scan = problems.States(k, w, v, gate, h[:, 0].float(), offsets, True, None)
        calls += [(states, scan), (output, problems.Output(k, k, v, h, gate, offsets, None, None))]
        if dtype == torch.bfloat16:
            inverse = torch.zeros(1, 100, 4, 64)
            calls += [(kkt, problems.Kkt(k, gate, gate, offsets, None))]
            calls += [(w_u, problems.WU(k, v, gate, inverse, gate, offsets, None))]
        if target == "sm_90a":
            launches = hopper_states.plans(scan, scan.new_outputs(), gpu, False)
            yield launches[max(launches)]
    for kernels, problem in calls:
        yield kernels.plan(problem, problem.new_outputs(), gpu, False)[-1]
