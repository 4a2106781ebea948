"""The sharded gated delta rule: summarise, gather, compose, and run from the true states.

States are [V, K] here. The backward pass mirrors the forward one: it takes pieces and ranks from the last to the
first, with each M transposed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from deltaflux.distributed import passes
from deltaflux.distributed.maps import accumulate, apply
from deltaflux.distributed.passes import Gradients, Passes
from deltaflux.distributed.pieces import SHARDED, Pieces, as_one_row
from deltaflux.distributed.shard import Shard
from deltaflux.ops.delta_rule.problem import TENSORS, Problem
from deltaflux.ops.delta_rule.registration import OPERATION
from deltaflux.ops.delta_rule.summaries import summarise, summarise_reverse
from deltaflux.runtime.operation import Results, gradients_by_name


def _by_piece(x: Tensor, batch: int) -> Tensor:
    return torch.unflatten(x, 0, (batch, -1)).transpose(0, 1)


def _message(problem: Problem, x: Tensor | None, rows: int) -> Tensor:
    """A rank with nothing to tell sends zeros."""
    if x is not None:
        return x.to(problem.state_dtype)
    return problem.v.new_zeros(len(problem.v), problem.v.shape[2], rows, problem.k.shape[3], dtype=problem.state_dtype)


def _run(problem: Problem, saving: bool) -> tuple[Any, Sequence[Any]]:
    if saving and OPERATION.run_saving:
        return OPERATION.run_saving(problem)
    return OPERATION.run(problem[:TENSORS], problem[TENSORS:]), ()


def _forward(shard: Shard, problem: Problem, saving: bool) -> tuple[Results, Sequence[Any]]:
    batch, _, _, values = problem.v.shape
    if not shard.crossed or not batch:
        return _run(problem, saving)
    pieces, matrices, maps = Pieces(shard, problem, saving), [], []
    for stretch in pieces.stretches:
        steps, matrix = (_by_piece(x, batch) for x in summarise(pieces.part(problem, stretch)))
        matrices.append(matrix.clone() if saving else matrix)
        maps.append(accumulate(steps, matrix))
    sent = shard.gather(_message(problem, maps[-1][-1] if shard.after else None, values + problem.k.shape[3]))
    steps, others = sent[..., :values, :], sent[..., values:, :]

    states = pieces.spread(problem, problem.initial_state, last=False)
    if shard.before:
        ranks = slice(shard.before.start, shard.rank)
        first = None if problem.initial_state is None else states[:, 0]
        states[:, 0] = apply(accumulate(steps[ranks], others[ranks])[-1], first)
    for stretch, own in zip(pieces.stretches, maps, strict=True):
        cut = states[:, stretch.pieces].transpose(0, 1)
        cut[1:] = apply(own[:-1], cut[0])
    later = others[shard.rank + 1 :][: len(shard.after)].flip(0) if saving else None
    del maps, sent, steps, others

    (o, final), saved = _run(pieces.whole(problem, states), saving)
    o = o.view(problem.v.shape).detach()  # Autograd would not let the caller change a view in place.
    return (o, None if final is None else pieces.collect(final, last=True)), (states, later, *matrices, *saved)


def _backward(shard: Shard, problem: Problem, saved: Sequence[Any], grad_o: Tensor, grad_final: Any) -> Gradients:
    batch, _, _, values = problem.v.shape
    if not shard.crossed or not batch:
        return gradients_by_name(OPERATION, problem, saved, (grad_o, grad_final))
    (states, later, *saved), pieces, maps = saved, Pieces(shard, problem, True), []
    for stretch in pieces.stretches:
        steps = summarise_reverse(pieces.part(problem, stretch), as_one_row(grad_o[:, stretch.tokens]))
        maps.append(accumulate(_by_piece(steps, batch).flip(0), saved.pop(0).flip(0).mT))
    leaving = pieces.spread(problem, grad_final, last=True)
    # Where a sequence ends, the gradient that is sent is the true one.
    ending = leaving[:, pieces.stretches[0].pieces.stop - 1] if shard.before and grad_final is not None else None
    sent = shard.gather(_message(problem, apply(maps[0][-1], ending) if shard.before else None, values))
    if shard.after:
        steps = sent[shard.rank + 1 : shard.after.stop].flip(0)
        leaving[:, -1] = apply(accumulate(steps, later.mT)[-1], None)
    for stretch, own in zip(pieces.stretches, maps, strict=True):
        cut = leaving[:, stretch.pieces].transpose(0, 1)
        cut[:-1] = apply(own[:-1], cut[-1]).flip(0)
    del maps, sent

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
