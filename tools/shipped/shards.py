from collections.abc import Iterator

import torch

from deltaflux.ops.delta_rule.portable import carry
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    for keys, reverse in ((128, False), (256, True)):
        x = torch.zeros(1, 2, 1, keys, keys)
        yield carry.plan(x, x, x, reverse, gpu)
