"""What the sharded operations share: each rank's part of the initial and final states, and the place in autograd.

Both passes are one node of the graph. So every rank makes the same collectives, whichever results its loss uses.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from deltaflux.distributed.shard import Shard
from deltaflux.runtime.dispatch import needs_gradients
from deltaflux.runtime.operation import Operation, Results

Gradients = dict[str, Any]


class Passes(NamedTuple):
    """Of an operation from tokens and initial states to tokens and final states.

    They get the problem of the sequences that the rank holds, each with the state before its very first token. A
    final state's gradient goes only to the rank where its sequence ends.
    """

    operation: Operation
    state: str  # The field of the initial states.
    forward: Callable[[Shard, Any, bool], tuple[Results, Sequence[Any]]]  # With True, it saves for `backward`.
    backward: Callable[[Shard, Any, Sequence[Any], Tensor, Tensor | None], Gradients]


def _rows(shard: Shard, batch: int, ending: bool = False) -> slice:
    """Among all states, those of the sequences that the rank holds, or of those that end on it."""
    return slice(batch * shard.sequences.start, batch * (shard.sequences.stop - (ending and bool(shard.after))))


def _held(passes: Passes, shard: Shard, problem: Any) -> Any:
    states = getattr(problem, passes.state)
    if states is not None:  # A dense batch has its rows even where it has no tokens.
        states = states[_rows(shard, len(problem[0]))] if shard.packed else states
    return problem._replace(cu_seqlens=shard.cu_seqlens, **{passes.state: states})


def _forward(passes: Passes, shard: Shard, problem: Any, saving: bool) -> tuple[Results, Sequence[Any]]:
    (y, final), saved = passes.forward(shard, _held(passes, shard, problem), saving)
    if final is not None:
        rows = _rows(shard, len(problem[0]), ending=True)
        ended, final = final[: rows.stop - rows.start], final.new_zeros(problem.sequences, *final.shape[1:])
        final[rows] = ended
        shard.sum_(final)
    return (y, final), saved


class _Sharded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, shard: Shard, problem: Any, *tensors: Any) -> tuple[Tensor | None, ...]:
        results, saved = _forward(passes, shard, problem, True)
        ctx.passes, ctx.shard, ctx.options = passes, shard, problem[len(tensors) :]
        ctx.save_for_backward(*tensors, *saved)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor, grad_final: Tensor | None) -> tuple[Tensor | None, ...]:
        passes, shard, stored, count = ctx.passes, ctx.shard, ctx.saved_tensors, ctx.passes.operation.tensors
        problem = passes.operation.problem(*stored[:count], *ctx.options)
        held, rows = _held(passes, shard, problem), _rows(shard, len(grad_y))
        if grad_final is not None:
            grad_final = shard.sum_(grad_final.clone(memory_format=torch.contiguous_format))
            grad_final[_rows(shard, len(grad_y), ending=True).stop :] = 0
            grad_final = grad_final[rows] if shard.packed else grad_final
        gradients = passes.backward(shard, held, stored[count:], grad_y, grad_final)
        own, gradients[passes.state] = gradients[passes.state], None
        if (states := getattr(problem, passes.state)) is not None:
            gradients[passes.state] = torch.zeros_like(states)
            gradients[passes.state][rows] = own[: rows.stop - rows.start]
        return None, None, None, *[gradients[name] for name in problem._fields[:count]]


def run(passes: Passes, shard: Shard, problem: Any) -> Any:
    """The results of a checked problem that has this rank's tokens, and the states of all sequences."""
    tensors = problem[: passes.operation.tensors]
    if needs_gradients(tensors):
        return _Sharded.apply(passes, shard, problem, *tensors)
    return _forward(passes, shard, problem, False)[0]
