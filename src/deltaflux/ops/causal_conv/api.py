"""The public functions of the causal convolution."""

from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.causal_conv import backends, split  # noqa: F401  An exported program may need its operator.
from deltaflux.ops.drafts.problem import Drafts, draft_fields, own_slots
from deltaflux.runtime import in_place, operation
from deltaflux.runtime.pools import Slots, as_slots

_call = operation.register(backends.OPERATION)
_update = in_place.register(backends.UPDATE)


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
    state_indices: Tensor | Slots | None = None,
    cu_seqlens: Tensor | None = None,
    drafts: Drafts | None = None,
    backend: str | None = None,
) -> Tensor:
    """Continue `causal_conv1d` by any number of tokens, updating the state in place. There are no gradients.

    Args:
        x: [N, D] or [N, T, D]. With `cu_seqlens`, [T, D] or [1, T, D].
        state: [N, D, L], or a pool [slots, D, L] with `state_indices`. It may have any strides and is never copied.
        state_indices: [N] int32 or int64. Sequence n uses slot `state_indices[n]`, and no two may use the same one.
            A negative index is padding, which touches no slot and gives zeros. `Slots` can say more.
        drafts: the tokens are drafts, which leave the sequence's state alone until `commit_drafts`.

    Returns:
        A contiguous y, shaped and typed like x.
    """
    read, write, fresh, padding = as_slots(state_indices) if drafts is None else own_slots(state_indices)
    tensors = (x, weight, bias, state, cu_seqlens, read, write, fresh, *draft_fields(drafts, state), None)
    return _update(tensors, (drafts is not None, padding, activation, backend))  # type: ignore[no-any-return]


@torch.library.custom_op(
    "deltaflux::causal_conv1d_update",
    mutates_args=("state",),
    schema="(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, Tensor? state_indices, str? activation, "
    "str? backend) -> Tensor",
)
def _stored_update(*fields: Any) -> Tensor:
    """The operator in programs that `torch.export` saved with version 0.2."""
    x, weight, bias, state, slots, activation, backend = fields
    return causal_conv1d_update(x, state, weight, bias, activation=activation, state_indices=slots, backend=backend)


_stored_update.register_fake(lambda x, *others: x.new_empty(x.shape))
