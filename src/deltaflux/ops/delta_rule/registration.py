"""The gated delta rule as operators of `torch.library`, for `torch.compile` and export.

The operators are opaque, so a traced graph does not depend on the length or the number of sequences. Their
arguments are the fields of a `Problem`.
"""

from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import backends, generic
from deltaflux.ops.delta_rule.inputs import check
from deltaflux.ops.delta_rule.problem import TENSORS, Problem
from deltaflux.runtime.dispatch import needs_gradients
from deltaflux.runtime.recompute import recompute_gradients

_FIELDS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, Tensor? initial_state, "
    "Tensor? cu_seqlens, Tensor? state_indices, Tensor? out, float? scale, bool output_final_state, "
    "bool use_qk_l2norm_in_kernel, bool use_gate_in_kernel, bool use_beta_sigmoid_in_kernel, bool allow_neg_eigval, "
    "bool state_v_first, str? backend, str form"
)
_DECODE_FIELDS = _FIELDS.replace("Tensor? initial_state", "Tensor(a!) state").replace("Tensor? out", "Tensor(b!) out")


def _as_tensors(problem: Problem, o: Tensor, final_state: Tensor | None) -> tuple[Tensor, Tensor]:
    """An operator cannot return None, so an empty tensor stands for no final state."""
    return o, o.new_empty(0, dtype=problem.state_dtype) if final_state is None else final_state


@torch.library.custom_op("deltaflux::gated_delta_rule", mutates_args=(), schema=f"({_FIELDS}) -> (Tensor, Tensor)")
def _forward(*fields: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*fields)
    with torch.no_grad():
        return _as_tensors(problem, *backends.run(fields[:TENSORS], fields[TENSORS:]))


@_forward.register_fake
def _forward_shapes(*fields: Any) -> tuple[Tensor, Tensor]:
    problem = Problem(*fields)
    return _as_tensors(problem, *problem.new_outputs())


@torch.library.custom_op(
    "deltaflux::gated_delta_rule_backward",
    mutates_args=(),
    schema=f"(Tensor grad_o, Tensor grad_final_state, {_FIELDS}) -> Tensor[]",
)
def _backward(grad_o: Tensor, grad_final_state: Tensor, *fields: Any) -> list[Tensor]:
    def forward(*tensors: Any) -> tuple[Tensor, Tensor]:
        problem = Problem(*tensors, *fields[len(tensors) :])
        return _as_tensors(problem, *generic.chunk_forward(problem))

    return recompute_gradients(forward, Problem(*fields).differentiable, (grad_o, grad_final_state))


@_backward.register_fake
def _backward_shapes(grad_o: Tensor, grad_final_state: Tensor, *fields: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in Problem(*fields).differentiable if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:TENSORS])
    ctx.options = inputs[TENSORS:]


def _differentiate(ctx: Any, grad_o: Tensor, grad_final_state: Tensor) -> tuple[Tensor | None, ...]:
    problem = Problem(*ctx.saved_tensors, *ctx.options)
    computed = iter(_backward(grad_o, grad_final_state, *problem))
    gradients = [None if x is None else next(computed) for x in problem.differentiable]
    return *gradients, *[None] * (len(problem) - len(gradients))


_forward.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op(
    "deltaflux::decode_gated_delta_rule", mutates_args=("state", "out"), schema=f"({_DECODE_FIELDS}) -> ()"
)
def _decode(*fields: Any) -> None:
    backends.run(fields[:TENSORS], fields[TENSORS:])


def run(call: Problem) -> tuple[Tensor, Tensor | None]:
    problem = check(call)
    if problem.form == "decode":
        o, _ = problem.new_outputs()
        _decode(*problem[: TENSORS - 1], o, *problem[TENSORS:])
        return o, None
    # The operator runs without grad mode, so what gradients mean for the choice of back end is settled here.
    backend = problem.backend
    if needs_gradients(problem.differentiable):
        if backend not in (None, "torch"):
            raise ValueError(f"backend={backend!r} cannot run this call: {backends.NO_BACKWARD}")
        backend = "torch"
    o, final_state = _forward(*problem[:-2], backend, problem.form)
    return o, final_state if problem.output_final_state else None
