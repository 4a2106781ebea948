"""The gates as operators of `torch.library`, for tracing and for the kernel's gradients."""

from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.gates import backends
from deltaflux.ops.gates.backends import Problem

_FIELDS = "Tensor a, Tensor b, Tensor A_log, Tensor? dt_bias, ScalarType? g_dtype, str? backend"


@torch.library.custom_op("deltaflux::gated_delta_gates", mutates_args=(), schema=f"({_FIELDS}) -> (Tensor, Tensor)")
def forward(*fields: Any) -> tuple[Tensor, Tensor]:
    return backends.run(Problem(*fields))


@forward.register_fake
def _forward_shapes(*fields: Any) -> tuple[Tensor, Tensor]:
    return Problem(*fields).new_outputs()


@torch.library.custom_op(
    "deltaflux::gated_delta_gates_backward",
    mutates_args=(),
    schema=f"(Tensor grad_g, Tensor grad_beta, {_FIELDS}) -> Tensor[]",
)
def _backward(grad_g: Tensor, grad_beta: Tensor, *fields: Any) -> list[Tensor]:
    return backends.run_backward(Problem(*fields), grad_g, grad_beta)


@_backward.register_fake
def _backward_shapes(grad_g: Tensor, grad_beta: Tensor, *fields: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in fields[:4] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _differentiate(ctx: Any, grad_g: Tensor, grad_beta: Tensor) -> tuple[Tensor | None, ...]:
    gradients = _backward(grad_g, grad_beta, *ctx.saved_tensors, *ctx.options)
    return *gradients, *[None] * (len(Problem._fields) - len(gradients))


forward.register_autograd(_differentiate, setup_context=_save)
