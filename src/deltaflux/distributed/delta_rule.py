"""The sharded gated delta rule: summarise the sequence that goes on, gather, compose, and run from the true state.

States are [V, K] here. In the backward pass the first sequence is summarised, and gradients move to earlier ranks.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltaflux.distributed import passes
from deltaflux.distributed.passes import Gradients, Passes
from deltaflux.distributed.shard import Shard
from deltaflux.ops.delta_rule.problem import TENSORS, Problem
from deltaflux.ops.delta_rule.registration import OPERATION
from deltaflux.ops.delta_rule.summaries import compose, summarise, summarise_reverse
from deltaflux.runtime.operation import Results, gradients_by_name

SHARDED = ("q", "k", "v", "g", "beta")


def _stretch(problem: Problem, tokens: slice, initial_state: Tensor | None) -> Problem:
    inputs = {name: getattr(problem, name)[:, tokens] for name in SHARDED}
    return problem._replace(**inputs, initial_state=initial_state, cu_seqlens=None)


def _new_zeros(problem: Problem, states: int, rows: int) -> Tensor:
    _, heads, _, keys = problem.state_shape
    return problem.v.new_zeros(states, heads, rows, keys, dtype=problem.state_dtype)


def _with_state(problem: Problem, states: Tensor | None, rows: slice, state: Tensor | None) -> Tensor:
    """A state for each sequence, with `state` in these rows. Zeros stand for None, or new offsets would recompile."""
    if state is not None and len(state) == problem.sequences:
        return state
    merged = _new_zeros(problem, problem.sequences, problem.v.shape[3])
    if states is not None:
        merged.copy_(states)
    if state is not None:
        merged[rows] = state
    return merged


def outgoing(shard: Shard, problem: Problem) -> Tensor:
    """What a rank sends: N, and below it M if any rank needs one. Where a sequence starts, N is its true state."""
    batch, (_, _, values, keys), initial = len(problem.v), problem.state_shape, problem.initial_state
    if not shard.after:
        return _new_zeros(problem, batch, values + keys * shard.spanned)
    initial = None if initial is None or shard.inside else initial[-batch:]
    state, matrix = summarise(_stretch(problem, shard.tokens_of(shard.sequences[-1]), initial), shard.inside)
    return (
        torch.cat([state, _new_zeros(problem, batch, keys) if matrix is None else matrix], 2)
        if shard.spanned
        else state
    )


def _forward(shard: Shard, problem: Problem, saving: bool) -> tuple[Results, Sequence[Any]]:
    entering = later_maps = None
    if shard.crossed:
        values, sent = problem.v.shape[3], shard.gather(outgoing(shard, problem))
        steps, maps = sent[:, :, :, :values], sent[:, :, :, values:]
        if shard.before:
            first, *between = shard.before
            entering = compose(steps[first], [steps[r] for r in between], [maps[r] for r in between]).contiguous()
        if saving and shard.after[:-1]:
            later_maps = torch.stack([maps[r] for r in reversed(shard.after[:-1])])
        problem = problem._replace(initial_state=_with_state(problem, problem.initial_state, slice(1), entering))
    if not saving:
        return OPERATION.run(problem[:TENSORS], problem[TENSORS:]), ()
    results, saved = OPERATION.run_saving(problem)  # type: ignore[misc]
    return results, (entering, later_maps, *saved)


def _backward(shard: Shard, problem: Problem, saved: Sequence[Any], grad_o: Tensor, grad_final: Any) -> Gradients:
    entering, later_maps, *saved = saved
    if shard.crossed:
        if shard.before:
            tokens, ending = shard.tokens_of(shard.sequences[0]), grad_final is not None and not shard.inside
            grad_leaving = grad_final[: len(grad_o)] if ending else None
            sent = shard.gather(summarise_reverse(_stretch(problem, tokens, None), grad_o[:, tokens], grad_leaving))
        else:
            sent = shard.gather(_new_zeros(problem, len(grad_o), grad_o.shape[3]))
        leaving = None
        if shard.after:
            last, *between = reversed(shard.after)
            leaving = compose(sent[last], [sent[r] for r in between], later_maps.mT if between else [])
        grad_final = _with_state(problem, grad_final, slice(-1, None), leaving)
        initial = _with_state(problem, problem.initial_state, slice(1), entering)
        problem = problem._replace(initial_state=initial, output_final_state=True)
    gradients = gradients_by_name(OPERATION, problem, saved, (grad_o, grad_final))
    if shard.before:  # It went to the earlier ranks.
        gradients["initial_state"][: len(grad_o)] = 0
    return gradients


_PASSES = Passes(OPERATION, "initial_state", _forward, _backward)


def run(shard: Shard, problem: Problem) -> tuple[Tensor, Tensor | None]:
    if problem.state_v_first:
        return passes.run(_PASSES, shard, problem)  # type: ignore[no-any-return]
    initial = None if problem.initial_state is None else problem.initial_state.mT
    o, final = passes.run(_PASSES, shard, problem._replace(initial_state=initial, state_v_first=True))
    return o, None if final is None else final.mT.contiguous()
