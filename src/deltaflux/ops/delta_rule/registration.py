"""The gated delta rule as operators of `torch.library`, for `torch.compile` and export.

The operators are opaque, so a traced graph does not depend on the length or the number of sequences. Their
arguments are the fields of a `Problem`.
"""

from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import backends, generic
from deltaflux.ops.delta_rule.problem import TENSORS, Problem

_FIELDS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, Tensor? initial_state, "
    "Tensor? cu_seqlens, float scale, bool l2norm, int beta_range, bool state_v_first, bool output_final_state, "
    "bool needs_gradients"
)


def _as_tensors(problem: Problem, o: Tensor, final_state: Tensor | None) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so an empty tensor stands for no final state."""
    return o, o.new_empty(0, dtype=problem.state_dtype) if final_state is None else final_state


@torch.library.custom_op(
    "deltaflux::chunk_gated_delta_rule", mutates_args=(), schema=f"({_FIELDS}, str? backend) -> (Tensor, Tensor)"
)
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments[:-1])
    return _as_tensors(problem, *backends.chunk_forward(problem, arguments[-1]))


@_forward.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*arguments[:-1])
    return _as_tensors(problem, *problem.new_outputs())


@torch.library.custom_op(
    "deltaflux::chunk_gated_delta_rule_backward",
    mutates_args=(),
    schema=f"(Tensor grad_o, Tensor grad_final_state, {_FIELDS}) -> Tensor[]",
)
def _backward(grad_o: Tensor, grad_final_state: Tensor, *fields: Any) -> list[Tensor]:
    """The gradient of each tensor that is not None, by running the `torch` back end again."""
    problem = Problem(*fields)
    given = {name: x for name, x in zip(Problem._fields, problem.tensors, strict=False) if x is not None}

    def forward(tensors: dict[str, Any]) -> tuple[Tensor, Tensor]:
        return _as_tensors(problem, *generic.chunk_forward(problem._replace(**tensors)))

    (gradients,) = torch.func.vjp(forward, given)[1]((grad_o, grad_final_state))
    return [x.clone(memory_format=torch.contiguous_format) for x in gradients.values()]


@_backward.register_fake
def _backward_shapes(grad_o: Tensor, grad_final_state: Tensor, *fields: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in Problem(*fields).tensors if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[: TENSORS + 1])  # With cu_seqlens.
    ctx.options = inputs[TENSORS + 1 : -1]


def _differentiate(ctx: Any, grad_o: Tensor, grad_final_state: Tensor) -> tuple[Tensor | None, ...]:
    problem = Problem(*ctx.saved_tensors, *ctx.options)
    gradients = iter(_backward(grad_o, grad_final_state, *problem))
    return *(None if x is None else next(gradients) for x in problem.tensors), *[None] * (len(problem) + 1 - TENSORS)


_forward.register_autograd(_differentiate, setup_context=_save)


def chunk_forward(problem: Problem, backend: str | None) -> tuple[Tensor, Tensor | None]:
    o, final_state = _forward(*problem, backend)
    return o, final_state if problem.output_final_state else None
