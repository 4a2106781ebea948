from collections.abc import Iterator

import torch

from deltaflux import DecodeCache, Drafts
from deltaflux.ops.delta_rule.log import Log, Upkeep
from deltaflux.ops.delta_rule.portable import drafts, log
from deltaflux.ops.delta_rule.speculation import Step
from deltaflux.ops.drafts.api import Commit
from deltaflux.ops.drafts.portable import plan_commit
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from shipped.delta_rule import make_problem


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    """The largest tile for one token, and the largest for a tree."""
    slots, table = torch.tensor([0]), torch.zeros(1, 4, dtype=torch.int32)
    rule = make_problem(torch.bfloat16, 128, 128, True)._replace(state_indices=slots, state_v_first=True)
    tensors = DecodeCache(rule.pool, 2, torch.bfloat16, drafts=4, state_v_first=True)._tensors
    for form, given in (("decode", Drafts()), ("prefill", Drafts(table))):
        yield min(drafts.plan(Step(rule._replace(form=form), given, Log(*tensors[1:])), gpu), key=lambda x: x.programs)
    upkeep = Upkeep(*tensors, slots, slots, True, -1, None)
    yield from log.plan_flush(upkeep, gpu) + log.plan_commit(upkeep, gpu)
    yield from plan_commit(Commit(rule.pool, slots, table, None, slots, None, -1, None), gpu)
