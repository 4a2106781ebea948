"""A checked call of the gated delta rule, as back ends receive it."""

from typing import NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    """Shapes, dtypes and devices agree; strides are the caller's."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None  # Given exactly when g is raw.
    dt_bias: Tensor | None
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    l2norm: bool
    beta_range: int  # The write strength is beta_range * sigmoid(beta), or beta itself with 0.
    state_v_first: bool
    output_final_state: bool
    needs_gradients: bool

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The fields that can have gradients."""
        return self.q, self.k, self.v, self.g, self.beta, self.A_log, self.dt_bias, self.initial_state

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def state_shape(self) -> tuple[int, int, int, int]:
        _, _, heads, values = self.v.shape
        keys = self.k.shape[3]
        return (self.sequences, heads, values, keys) if self.state_v_first else (self.sequences, heads, keys, values)

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.float64 if self.v.dtype == torch.float64 else torch.float32

    def new_outputs(self) -> tuple[Tensor, Tensor | None]:
        """The output and, if asked for, the final state: dense and uninitialised."""
        o = torch.empty_like(self.v, memory_format=torch.contiguous_format)
        return o, o.new_empty(self.state_shape, dtype=self.state_dtype) if self.output_final_state else None


TENSORS = Problem._fields.index("cu_seqlens")
"""The length of `Problem.tensors`."""
