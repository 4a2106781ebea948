"""Decode on the `torch` back end: gather the states that are in use, take a token at a time, and put them back."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.generic import activate
from deltaflux.ops.delta_rule.log import Log, each_alone, flush, pack, update, write_marks
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.ops.drafts.generic import find_paths, first_slots, lay_out, walk
from deltaflux.ops.drafts.problem import Bounds, Drafts
from deltaflux.runtime.pools import read_states, write_states

_ONE_TOKEN = Bounds(1, -1, 0)


def decode(
    problem: Problem, drafts: Drafts | None = None, bounds: Bounds = _ONE_TOKEN, log: Log | None = None
) -> Tensor:
    """Deferring gains nothing here, so a log's pending entries are applied first, and it takes only drafts."""
    o, _ = problem.new_outputs()
    given, tokens = drafts or Drafts(), o.shape[1]
    pools = (problem.pool, problem.pool if given.states is None else given.states)
    pool, step_pool = (x.mT if problem.state_v_first else x for x in pools)
    step: Callable[..., Sequence[Tensor]] = partial(_step, problem, log is not None)
    if problem.batch_invariant:
        step = partial(each_alone, step)
    with torch.autocast(o.device.type, enabled=False):
        if tokens == 1 and all(x is None for x in (drafts, log, problem.slots, problem.cu_seqlens)):
            state, result, *_ = step(pool.to(problem.state_dtype), *(x[:, 0] for x in problem[:5]))
            pool.copy_(state)
            return o.copy_(result[:, None])

        routes = problem.routes()
        if log is not None:
            flush(log, pool, routes.target)
        first = read_states(pool, first_slots(given, bounds, routes)).to(problem.state_dtype)
        steps = lay_out(given, _ONE_TOKEN if drafts is None else bounds, problem.cu_seqlens, tokens, routes.padding)
        last, entries = walk(steps, step, problem[:5], first, step_pool, o)
        if drafts is None:
            idle = (routes.source == routes.target) & ~steps.present.any(1)
            write_states(pool, torch.where(idle, -1, routes.target), last)
        elif log is not None:
            write_states(pool, torch.where(routes.source < 0, routes.target, -1), first)
            for x, new in zip(log[:3], entries, strict=False):
                write_states(x[:, : new.shape[1]], routes.target, new)
            write_states(log.paths[:, : steps.token.shape[1]], routes.target, find_paths(steps))
        if log is not None:
            write_marks(log, routes.target, pack(0, 0, steps.present.sum(1) * (drafts is not None)))
        return o


def _step(problem: Problem, logged: bool, state: Tensor, *rows: Tensor) -> tuple[Tensor, ...]:
    """The next state, the output and if `logged` an entry, from q, k, v, g and beta without their token axis."""
    q, k, v, g, beta = activate(problem, *rows)
    group = v.shape[1] // k.shape[1]
    q, k = (x.repeat_interleave(group, dim=1) for x in (q, k))
    u = beta[..., None] * (v - g.exp()[..., None] * (k[..., None, :] @ state).squeeze(-2))
    state = update(state, k, u, g)
    o = (q[..., None, :] @ state).squeeze(-2)
    if not logged:
        return state, o
    if problem.use_qk_l2norm_in_kernel:
        u = u * (rows[1].to(u.dtype).square().sum(-1, keepdim=True) + 1e-6).rsqrt().repeat_interleave(group, dim=1)
    return state, o, rows[1], u, g / math.log(2)
