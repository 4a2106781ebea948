from collections.abc import Iterator

import torch

from deltaflux.ops.gates import portable as gates
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    for heads in (32, 30):
        a, parameter = torch.zeros(100, heads, dtype=torch.bfloat16), torch.zeros(heads)
        yield gates.plan(a, a, parameter, parameter, (a.float(), a))
        yield gates.plan(a, a, parameter, parameter, (a, a), (a.float(), a, a.float()))
