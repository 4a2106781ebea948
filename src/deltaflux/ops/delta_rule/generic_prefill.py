"""Prefill on the `torch` back end: gather the states, run the chunked form, and put them back."""

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.generic import as_packed, scan_states
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.pools import read_states, resolve_checkpoints, write_states


def prefill(problem: Problem) -> Tensor:
    out, _ = problem.new_outputs()
    (source, target, padding), checkpoints = problem.routes(), problem.checkpoints
    packed, offsets = as_packed(problem._replace(initial_state=read_states(problem.pool, source)))
    stops = None
    if checkpoints is not None:
        tokens, rows = resolve_checkpoints(checkpoints, padding)
        stops = torch.where(rows >= 0, offsets[:-1, None] + tokens - 1, -1).flatten()
    o, states = scan_states(packed, stops)
    write_states(problem.pool, target, states[: len(target)])
    if checkpoints is not None:
        write_states(checkpoints.states, rows.flatten(), states[len(target) :])
    if problem.slots is not None and len(target) > 0:
        owner = torch.searchsorted(offsets[1:], torch.arange(o.shape[1], device=o.device), right=True)
        o.masked_fill_(padding[owner.clamp(max=len(target) - 1), None, None], 0)
    return out.copy_(o.view(out.shape))
