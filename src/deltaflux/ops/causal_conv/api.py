"""The public functions of the causal convolution."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from deltaflux.ops.causal_conv import backends, split  # noqa: F401  An exported program may need its operator.
from deltaflux.ops.causal_conv.problem import Update, check_update
from deltaflux.runtime.dispatch import is_traced, needs_gradients
from deltaflux.runtime.operation import register

_call = register(backends.OPERATION)


@torch.library.custom_op(
    "deltaflux::causal_conv1d_update",
    mutates_args=("state",),
    schema="(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, Tensor? state_indices, str? activation, "
    "str? backend) -> Tensor",
)
def _update(*fields: Any) -> Tensor:
    return backends.update(fields[:5], fields[5:])


_update.register_fake(lambda x, *others: x.new_empty(x.shape))


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """y[t] = activation(bias + sum_j weight[:, j] x[t - W + 1 + j]) within each sequence, with gradients.

    Args:
        x: [B, T, D], with any strides.
        weight, bias: [D, W] and [D], of any floating-point dtype.
        activation: None, or "silu", which is also called "swish".
        initial_state: [N, D, L] with L >= W - 1: each sequence's last L inputs, oldest first. None stands for zeros.
            It is not modified.
        output_final_state: also return the state after each sequence's last token.
        cu_seqlens: [N + 1] int32 or int64 offsets of sequences packed into B = 1. Tokens outside every sequence give
            zeros.
        backend: "triton", "cpu" or "torch" to use that one or raise with its reason. None picks the fastest.

    Returns:
        A contiguous y, shaped and typed like x, and the final state or None. The final state is shaped and typed
        like the initial one; without that it is [N, D, W] and typed like x.
    """
    tensors = (x, weight, bias, initial_state, cu_seqlens)
    return _call(tensors, (activation, output_final_state, backend))  # type: ignore[no-any-return]


def causal_conv1d_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    state_indices: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Continue `causal_conv1d` by a token or a few, updating the state in place. There are no gradients.

    Args:
        x: [N, D] or [N, T, D].
        state: [N, D, L], or a pool [slots, D, L] with `state_indices`. It may have any strides and is never copied.
        state_indices: [N] int32 or int64. Sequence n uses slot `state_indices[n]`, and no two may use the same one.
            A negative index is padding, which touches no slot and gives zeros.

    Returns:
        A contiguous y, shaped and typed like x.
    """
    tensors = (x, weight, bias, state, state_indices)
    if is_traced(x) or needs_gradients(tensors):
        return _update(*check_update(Update(*tensors, activation, backend)))  # type: ignore[no-any-return]
    y = backends.update(tensors, (activation, backend))
    increment_version(state)  # Autograd cannot see a kernel's writes, and must not use what it saved before.
    return y
