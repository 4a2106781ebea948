"""The sharded gated delta rule: summarise, gather, compose, and run from the true states.

States are [V, K] here. The backward pass mirrors the forward one: it takes pieces and ranks from the last to the
first, with each M transposed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltaflux.distributed import passes
from deltaflux.distributed.passes import Gradients, Passes
from deltaflux.distributed.pieces import SHARDED, Pieces, as_one_row
from deltaflux.distributed.shard import Shard
from deltaflux.ops.delta_rule.problem import TENSORS, Problem
from deltaflux.ops.delta_rule.registration import OPERATION
from deltaflux.ops.delta_rule.summaries import carry, summarise, summarise_reverse
from deltaflux.runtime.operation import Results, gradients_by_name


def _by_row(x: Tensor, batch: int) -> Tensor:
    return torch.unflatten(x, 0, (batch, -1))


def _new_message(problem: Problem, rows: int) -> Tensor:
    batch, _, heads, _ = problem.v.shape
    return problem.v.new_zeros(batch, 1, heads, rows, problem.k.shape[3], dtype=problem.state_dtype)


def _gather(shard: Shard, message: Tensor) -> Tensor:
    """[B, ranks, HV, rows, K]."""
    return shard.gather(message[:, 0]).transpose(0, 1)


def _between(shard: Shard) -> slice:
    """The later ranks that the last sequence passes through."""
    return slice(shard.after.start, shard.after.stop - 1)


def _run(problem: Problem, saving: bool) -> tuple[Any, Sequence[Any]]:
    if saving and OPERATION.run_saving:
        return OPERATION.run_saving(problem)
    return OPERATION.run(problem[:TENSORS], problem[TENSORS:]), ()


def _forward(shard: Shard, problem: Problem, saving: bool) -> tuple[Results, Sequence[Any]]:
    batch, _, _, values = problem.v.shape
    if not shard.crossed or not batch:
        return _run(problem, saving)
    pieces = Pieces(shard, problem, saving)
    summaries = [summarise(pieces.part(problem, stretch)) for stretch in pieces.stretches]
    summaries = [(_by_row(steps, batch), _by_row(maps, batch)) for steps, maps in summaries]
    message = _new_message(problem, values + problem.k.shape[3])
    if shard.after:  # N above M, which is what becomes of the identity.
        message.diagonal(-values, 3, 4).fill_(1)
        carry(problem, *summaries[-1], message)
    steps, maps = _gather(shard, message).split([values, problem.k.shape[3]], 3)

    states, before = pieces.spread(problem, problem.initial_state, last=False), slice(shard.before.start, shard.rank)
    carry(problem, steps[:, before], maps[:, before], states[:, :1])
    for stretch, (own_steps, own_maps) in zip(pieces.stretches, summaries, strict=True):
        carry(problem, own_steps[:, :-1], own_maps[:, :-1], states[:, stretch.pieces])
    kept = [maps[:, _between(shard)].clone(), *(x.contiguous() for _, x in summaries)] if saving else []

    (o, final), saved = _run(pieces.whole(problem, states), saving)
    o = o.view(problem.v.shape).detach()  # Autograd would not let the caller change a view in place.
    return (o, None if final is None else pieces.collect(final, last=True)), (states, *kept, *saved)


def _backward(shard: Shard, problem: Problem, saved: Sequence[Any], grad_o: Tensor, grad_final: Any) -> Gradients:
    batch, _, _, values = problem.v.shape
    if not shard.crossed or not batch:
        return gradients_by_name(OPERATION, problem, saved, (grad_o, grad_final))
    (states, later_maps, *saved), pieces, summaries = saved, Pieces(shard, problem, True), []
    for stretch in pieces.stretches:
        steps = summarise_reverse(pieces.part(problem, stretch), as_one_row(grad_o[:, stretch.tokens]))
        summaries.append((_by_row(steps, batch), saved.pop(0)))
    leaving, message = pieces.spread(problem, grad_final, last=True), _new_message(problem, values)
    if shard.before:  # Where a sequence ends, this is its true gradient.
        message.copy_(leaving[:, pieces.stretches[0].pieces][:, -1:])
        carry(problem, *summaries[0], message, reverse=True)
    steps = _gather(shard, message)

    if shard.after:
        leaving[:, -1] = steps[:, shard.after[-1]]
        carry(problem, steps[:, _between(shard)], later_maps, leaving[:, -1:], reverse=True)
    for stretch, (own_steps, own_maps) in zip(pieces.stretches, summaries, strict=True):
        carry(problem, own_steps[:, 1:], own_maps[:, 1:], leaving[:, stretch.pieces], reverse=True)

    whole = pieces.whole(problem, states)._replace(output_final_state=True)
    gradients = gradients_by_name(OPERATION, whole, saved, (as_one_row(grad_o), leaving.flatten(0, 1)))
    gradients |= {name: gradients[name].view(getattr(problem, name).shape) for name in SHARDED}
    if problem.initial_state is not None:
        gradients["initial_state"] = pieces.collect(gradients["initial_state"], last=False)
        gradients["initial_state"][: batch * bool(shard.before)] = 0  # The rank where the sequence starts has it.
    return gradients


_PASSES = Passes(OPERATION, "initial_state", _forward, _backward)


def run(shard: Shard, problem: Problem) -> tuple[Tensor, Tensor | None]:
    if problem.state_v_first:
        return passes.run(_PASSES, shard, problem)  # type: ignore[no-any-return]
    initial = None if problem.initial_state is None else problem.initial_state.mT
    o, final = passes.run(_PASSES, shard, problem._replace(initial_state=initial, state_v_first=True))
    return o, None if final is None else final.mT.contiguous()
