"""The sharded convolution: gather each rank's last L inputs, which become the first sequence's state on later ranks.

In the backward pass the gradient of that state is gathered, and each rank takes the part for its own tokens.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from deltaflux.distributed import passes
from deltaflux.distributed.passes import Gradients, Passes
from deltaflux.distributed.shard import Shard
from deltaflux.ops.causal_conv.backends import OPERATION
from deltaflux.ops.causal_conv.problem import Problem
from deltaflux.runtime.operation import Results, gradients_by_name


def _reach(shard: Shard, sender: int, receiver: int, sequence: int, size: int) -> tuple[int, slice]:
    """How many of the sender's last tokens are in the receiver's state of a sequence, and their places there."""
    origin, end = shard.bounds[receiver] - size, shard.bounds[sender + 1]
    count = max(end - max(origin, shard.bounds[sender], shard.offsets[sequence]), 0)
    return count, slice(end - count - origin, end - origin) if count else slice(0)


def _shift(shard: Shard, size: int) -> int:
    """How far earlier ranks' tokens have moved the first sequence's initial state."""
    return min(shard.start - shard.offsets[shard.sequences[0]], size)


def _forward(shard: Shard, problem: Problem, saving: bool) -> tuple[Results, Sequence[Any]]:
    (batch, tokens, _), size, count = problem.x.shape, problem.history, OPERATION.tensors
    if shard.crossed and size:
        tails = shard.gather(pad(problem.x[:, max(tokens - size, 0) :].mT, (max(size - tokens, 0), 0)))
        state = problem.new_state().zero_() if problem.state is None else problem.new_state().copy_(problem.state)
        if shard.before and problem.state is not None:
            shift = _shift(shard, size)
            state[:batch, :, : size - shift] = problem.state[:batch, :, shift:]
        for rank in shard.before:
            taken, places = _reach(shard, rank, shard.rank, shard.sequences[0], size)
            if taken:
                state[:batch, :, places] = tails[rank, :, :, size - taken :]
        problem = problem._replace(state=state)
    return OPERATION.run(problem[:count], problem[count:]), (problem.state,)


def _backward(shard: Shard, problem: Problem, saved: Sequence[Any], grad_y: Tensor, grad_final: Any) -> Gradients:
    (batch, tokens, channels), size = problem.x.shape, problem.history
    gradients = gradients_by_name(OPERATION, problem._replace(state=saved[0]), (), (grad_y, grad_final))
    if shard.crossed and size:
        entering = gradients["state"][:batch] if shard.before else saved[0].new_zeros(batch, channels, size)
        sent = shard.gather(entering)
        for rank in shard.after:
            taken, places = _reach(shard, shard.rank, rank, shard.sequences[-1], size)
            if taken:
                gradients["x"][:, tokens - taken :] += sent[rank, :, :, places].mT
        if shard.before and problem.state is not None:
            shift = _shift(shard, size)
            entering.copy_(pad(entering[:, :, : size - shift], (shift, 0)))
    return gradients


run = partial(passes.run, Passes(OPERATION, "state", _forward, _backward))
