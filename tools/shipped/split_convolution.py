from collections.abc import Iterator

import torch

from deltaflux.ops.causal_conv.portable import backward
from deltaflux.ops.causal_conv.split import Split
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    x = torch.zeros(1, 64, 8192, dtype=torch.bfloat16)
    split = Split(x, x.new_zeros(8192, 4), None, None, "silu", 2048, None)
    dq, *others = split.new_outputs()
    yield backward.plan(split.whole, dq, None, split.whole.new_gradients(), gpu, others)[0]
