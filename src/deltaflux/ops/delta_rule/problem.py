"""A call of the gated delta rule, in any of its forms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.runtime.pools import Checkpoints, Routes, Slots, resolve


class Gradients(NamedTuple):
    """Dense, and shaped and typed like the inputs. An input that is None has none."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None
    dt_bias: Tensor | None
    initial_state: Tensor | None


class GateParts(NamedTuple):
    """Terms of dg and dbeta in float32, each [blocks, HV, terms, tokens of a block]."""

    g: Tensor
    beta: Tensor
    # With this, dg_t sums `g` from t on and `leaving` before t. And `beta` comes from dV in place of Z, except in the
    # rows of a tiny beta, where dV still holds Z.
    leaving: Tensor | None = None


def new_like(*inputs: Tensor | None) -> list[Any]:
    """Room for their gradients."""
    return [None if x is None else x.new_empty(x.shape) for x in inputs]


class Scan(NamedTuple):
    """The tensors of a pass over the sequences.

    The reverse pass has the forward one's shape: it takes dO for v and the final state's gradient for the initial
    state, and gives the gradients of v and of the initial state.
    """

    v: Tensor
    o: Tensor
    initial_state: Tensor | None
    final_state: Tensor | None
    # What training keeps: Y or Z, shaped like v, and states [slots, V, HV, K] numbered by `saved_slot`.
    solved: Tensor | None = None
    states: Tensor | None = None
    reverse: bool = False

    @property
    def edges(self) -> int:
        return 0 if self.initial_state is None else self.initial_state.shape[0]


class Problem(NamedTuple):
    """The public arguments. Back ends get one that `inputs.check` has passed; strides are the caller's."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    initial_state: Tensor | None = None  # In prefill and decode, the state that is updated.
    cu_seqlens: Tensor | None = None
    state_indices: Tensor | None = None
    out: Tensor | None = None
    scale: float | None = None
    output_final_state: bool = False
    use_qk_l2norm_in_kernel: bool = False
    use_gate_in_kernel: bool = False
    use_beta_sigmoid_in_kernel: bool = False
    allow_neg_eigval: bool = False
    state_v_first: bool = False
    backend: str | None = None
    form: str = "chunk"  # Or "recurrent", "prefill" or "decode".
    batch_invariant: bool = False
    # The rest of `Slots`, and `Checkpoints`. They come last so that other calls need not pass them.
    padding: int = -1
    write_indices: Tensor | None = None
    fresh: Tensor | None = None
    checkpoint_states: Tensor | None = None  # None is also the pool itself.
    checkpoint_tokens: Tensor | None = None
    checkpoint_slots: Tensor | None = None

    @classmethod
    def of(cls, inputs: tuple[Any, ...], options: tuple[Any, ...]) -> "Problem":
        """From all of a call's tensors and all of its other fields."""
        return cls(*inputs[:TENSORS], *options, *inputs[TENSORS:])

    @property
    def in_place(self) -> bool:
        return self.form in ("prefill", "decode")

    @property
    def chunked(self) -> bool:
        return self.form in ("chunk", "prefill")

    @property
    def pool(self) -> Tensor:
        """The state of a call that works in place."""
        assert self.initial_state is not None
        return self.initial_state

    @property
    def slots(self) -> Slots | None:
        read = self.state_indices
        return None if read is None else Slots(read, self.write_indices, self.fresh, self.padding)

    @property
    def checkpoints(self) -> Checkpoints | None:
        if self.checkpoint_tokens is None:
            return None
        states = self.pool if self.checkpoint_states is None else self.checkpoint_states
        return Checkpoints(states, self.checkpoint_tokens, self.checkpoint_slots)

    @property
    def differentiable(self) -> tuple[Tensor | None, ...]:
        """The leading fields, which can have gradients."""
        return self.q, self.k, self.v, self.g, self.beta, self.A_log, self.dt_bias, self.initial_state

    @property
    def query_scale(self) -> float:
        return float(self.k.shape[3] ** -0.5 if self.scale is None else self.scale)

    @property
    def beta_range(self) -> int:
        """The write strength is this times sigmoid(beta), or beta itself with 0."""
        return (2 if self.allow_neg_eigval else 1) if self.use_beta_sigmoid_in_kernel else 0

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

    def routes(self) -> Routes:
        slots = self.slots or Slots(torch.arange(self.sequences, device=self.v.device))
        return resolve(slots, len(self.pool))

    def new_outputs(self) -> tuple[Tensor, Tensor | None]:
        """The output and, if asked for, the final state. Apart from the caller's `out`, both are dense and new."""
        o = self.v.new_empty(self.v.shape) if self.out is None else self.out
        return o, o.new_empty(self.state_shape, dtype=self.state_dtype) if self.output_final_state else None

    def new_gradients(self) -> Gradients:
        return Gradients._make(new_like(*self.differentiable))


TENSORS = Problem._fields.index("scale")
"""The number of leading fields that hold tensors."""
PLAIN_FIELDS = Problem._fields.index("padding")
"""The number of fields of a call that has neither `Slots` nor `Checkpoints`."""
