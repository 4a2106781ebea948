"""The jobs of one rank of a sharded sequence, beside a plain call on the same tokens from the true state.

They need one device: all ranks are taken to have the same tokens, so a copy of the rank's own message stands in for
the collective. The times hold no communication, and no agreement between hosts.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux import chunk_gated_delta_rule, distributed
from deltaflux.bench.accuracy import GRADIENT_TOLERANCE, TOLERANCE, relative_error, worst
from deltaflux.bench.inputs import Shape, make_inputs
from deltaflux.bench.job import Inputs, Job, Problems
from deltaflux.bench.timing import Call
from deltaflux.distributed.pieces import SHARDED
from deltaflux.distributed.shard import Shard

RANKS = 8
RANK = 6  # Of those that summarise in both directions, it composes the most.
TOKENS = 2**20


class _Alone(Shard):
    def gather(self, x: Tensor) -> Tensor:
        return x.expand(RANKS, *x.shape).clone()


def _inputs(shape: Shape, dtype: torch.dtype, device: torch.device) -> Inputs:
    """With the output's gradient, and the true state that enters the shard and gradient of the one that leaves it."""
    inputs = make_inputs(shape, "raw", dtype, device)
    inputs.update(cu_seqlens=None, output_final_state=False)
    state = torch.zeros_like(inputs.pop("initial_state"))
    plain: Any = partial(partial(chunk_gated_delta_rule, **inputs), output_final_state=True)
    grad_o, grad_leaving = inputs["v"].flip(1), torch.zeros_like(state)
    for _ in range(RANKS - 1 - RANK):
        leaf = state.clone().requires_grad_()
        (grad_leaving,) = torch.autograd.grad(plain(initial_state=leaf), leaf, (grad_o, grad_leaving))
    for _ in range(RANK):
        state = plain(initial_state=state)[1]
    return inputs | {"entering": state, "upstream": (grad_o, grad_leaving)}


def _problems(gpu: bool) -> Problems:
    tokens = TOKENS // RANKS if gpu else 512
    return {str(shape): partial(_inputs, shape) for shape in (Shape(16, 32, (tokens,)), Shape(2, 8, (tokens,)))}


def _call(function: Callable[..., Any], inputs: Inputs, training: bool) -> Call:
    """It returns the output and, in training, the gradients of the tokens' inputs."""
    arguments = {name: x for name, x in inputs.items() if name not in ("entering", "upstream")}

    def call() -> tuple[Tensor, ...]:
        leaves = {name: inputs[name].detach().requires_grad_() for name in SHARDED} if training else {}
        results = [x for x in function(**arguments | leaves) if x is not None]
        upstream = inputs["upstream"][: len(results)]
        return results[0].detach(), *(torch.autograd.grad(results, [*leaves.values()], upstream) if training else ())

    return call


def _sharded(training: bool, function: Callable[..., Any], inputs: Inputs) -> Call:
    if function is not distributed.chunk_gated_delta_rule and not isinstance(function, partial):
        raise ValueError("a sharded call is not compiled")
    bounds = [rank * inputs["v"].shape[1] for rank in range(RANKS + 1)]
    return _call(partial(function, group=_Alone(None, RANK, bounds, None, inputs["v"].device)), inputs, training)


def _plain(training: bool, inputs: Inputs) -> Call:
    states = {"initial_state": inputs["entering"], "output_final_state": training}
    return _call(chunk_gated_delta_rule, inputs | states, training)


def _checker(training: bool, inputs: Inputs) -> Callable[[Any], float]:
    """On the first value heads, which forget slowest. Each error is scaled to the output's tolerance from its own."""
    dtype, group = inputs["v"].dtype, inputs["v"].shape[2] // inputs["k"].shape[2]
    wide = {name: inputs[name][:, :, : 1 if name in "qk" else group].double() for name in SHARDED}
    wide |= {name: inputs[name][:group] for name in ("A_log", "dt_bias")}
    upstream = (inputs["upstream"][0][:, :, :group].double(), inputs["upstream"][1][:, :group].double())
    exact: Any = _plain(training, inputs | wide | {"entering": inputs["entering"][:, :group], "upstream": upstream})()
    limits = (TOLERANCE[dtype], *[GRADIENT_TOLERANCE[dtype][0]] * 3, *[GRADIENT_TOLERANCE[dtype][1]] * 2)

    def error(results: Any) -> float:
        pairs = zip(results, exact, limits[: len(exact)], strict=True)
        return worst(relative_error(x[:, :, : e.shape[2]], e, 2) * TOLERANCE[dtype] / limit for x, e, limit in pairs)

    return error


JOBS = {
    name: Job(
        distributed.chunk_gated_delta_rule,
        _problems,
        {"unsharded": partial(_plain, training)},
        partial(_checker, training),
        bind=partial(_sharded, training),
        shares_check=True,
    )
    for name, training in (("shard", False), ("shard-training", True))
}
