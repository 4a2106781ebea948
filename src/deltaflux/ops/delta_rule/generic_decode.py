"""Decode on the `torch` back end: gather the rows that are in use, take one step, and put them back."""

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.generic import activate, decay_parts
from deltaflux.ops.delta_rule.problem import Problem


def decode(problem: Problem) -> Tensor:
    o, _ = problem.new_outputs()
    pool, indices, offsets = problem.initial_state, problem.state_indices, problem.cu_seqlens
    assert pool is not None
    if o.numel() == 0 or problem.sequences == 0 or len(pool) == 0:
        return o.zero_()
    with torch.autocast(o.device.type, enabled=False):
        rows = [x.flatten(0, 1) for x in problem[:5]]
        if indices is None and offsets is None:
            result, state = _step(problem, rows, pool)
            pool.copy_(state)
            return o.copy_(result[:, None])

        sequence = torch.arange(problem.sequences, device=o.device)
        slot = sequence if indices is None else indices.long()
        token = sequence if offsets is None else offsets[:-1].long().clamp(0, len(rows[0]) - 1)
        live = slot >= 0 if offsets is None else (slot >= 0) & (offsets.diff() > 0)
        # Leaving out the other rows would need a read on the host, so each repeats a live one, if there is any.
        source = torch.where(live, sequence, live.int().argmax())
        slot, token, live = slot[source].clamp(0, len(pool) - 1), token[source], live.any()
        old = pool.index_select(0, slot)
        result, state = _step(problem, [x.index_select(0, token) for x in rows], old)
        pool.index_copy_(0, slot, torch.where(live, state.to(pool.dtype), old))
        o.zero_().flatten(0, 1).index_copy_(0, token, torch.where(live, result.to(o.dtype), 0))
        return o


def _step(problem: Problem, rows: list[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    """The output [N, HV, V] and the next state, from q, k, v, g and beta without their token axis."""
    q, k, v, g, beta = activate(problem, *rows)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1)[..., None, :] for x in (q, k))
    keep, change = decay_parts(g[..., None, None])
    state = (state.mT if problem.state_v_first else state).to(v.dtype)
    u = beta[..., None, None] * (v[..., None, :] - (keep + change) * (k @ state))
    state = (state * change).addcmul_(k.mT, u).addcmul_(state, keep)
    return (q @ state).squeeze(-2), state.mT if problem.state_v_first else state
