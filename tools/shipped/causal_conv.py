from collections.abc import Iterator

import torch

from deltaflux.ops.causal_conv.portable import backward, forward, update
from deltaflux.ops.causal_conv.problem import Problem, Update
from deltaflux.ops.drafts.problem import Drafts
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    x, weight, bias = torch.zeros(1, 64, 2880, dtype=torch.bfloat16), torch.zeros(2880, 4), torch.zeros(2880)
    state, offsets = x.new_zeros(2, 2880, 4), torch.tensor([0, 3, 64])
    packed = Problem(x, weight, bias, state, offsets, "silu", True, None)
    yield from forward.plan(packed, x, state)
    yield from backward.plan(packed, x, state, packed.new_gradients(), gpu)
    yield from forward.plan(Problem(x.mT.contiguous().mT, weight, None, None, None, "silu", False, None), x, None)
    yield from update.plan(Update(x[0, :2], weight, None, state, out=x[0, :2], activation="silu"), gpu)
    tables, pool = torch.zeros(2, 2, 4, dtype=torch.int32), state[..., 1:].mT.contiguous().mT
    drafts = Drafts(*tables, resume=offsets[:2])
    yield from update.plan(Update(x, weight, bias, pool, offsets, offsets[:2], None, None, *drafts, x, True), gpu)
