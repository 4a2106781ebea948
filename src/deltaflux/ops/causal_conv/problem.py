"""The arguments of the convolution and of its update, and their validation."""

from typing import NamedTuple

from torch import Tensor

from deltaflux.ops.drafts.generic import find_routes
from deltaflux.ops.drafts.problem import Bounds, Drafts, check_drafts, find_bounds
from deltaflux.runtime.checks import (
    FLOATS,
    check_packing,
    check_rank,
    check_shape,
    check_tensor,
    check_writable,
)
from deltaflux.runtime.dispatch import check_backend
from deltaflux.runtime.in_place import refuse_gradients
from deltaflux.runtime.pools import Routes, Slots, check_slot_tensors


class Problem(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    state: Tensor | None
    cu_seqlens: Tensor | None
    activation: str | None
    output_final_state: bool
    backend: str | None

    @property
    def sequences(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def history(self) -> int:
        """L, the number of inputs that a state holds."""
        return self.weight.shape[1] if self.state is None else self.state.shape[2]

    def new_state(self) -> Tensor:
        return (self.x if self.state is None else self.state).new_empty(self.sequences, self.x.shape[2], self.history)

    def new_outputs(self) -> tuple[Tensor, Tensor | None]:
        return self.x.new_empty(self.x.shape), self.new_state() if self.output_final_state else None

    def new_gradients(self) -> list[Tensor | None]:
        return [x if x is None else x.new_empty(x.shape) for x in (self.x, self.weight, self.bias, self.state)]


class Update(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    state: Tensor
    cu_seqlens: Tensor | None = None
    state_indices: Tensor | None = None
    write_indices: Tensor | None = None
    fresh: Tensor | None = None
    parents: Tensor | None = None
    step_slots: Tensor | None = None
    step_states: Tensor | None = None
    resume: Tensor | None = None
    out: Tensor | None = None  # Dense, and set for back ends.
    drafting: bool = False
    padding: int = -1
    activation: str | None = None
    backend: str | None = None

    @property
    def sequences(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def slots(self) -> Slots | None:
        read = self.state_indices
        return None if read is None else Slots(read, self.write_indices, self.fresh, self.padding)

    @property
    def drafts(self) -> Drafts:
        return Drafts(self.parents, self.step_slots, self.step_states, self.resume)

    @property
    def step_pool(self) -> Tensor:
        return self.state if self.step_states is None else self.step_states

    @property
    def bounds(self) -> Bounds:
        return find_bounds(self.drafts, self.state, self.padding)

    def routes(self) -> Routes:
        return find_routes(self.slots, self.state)


def as_rows(problem: Problem | Update, x: Tensor) -> Tensor:
    """x or y as [B, T, D]."""
    return x if x.dim() == 3 else x[:, None] if problem.cu_seqlens is None else x[None]


def _check_filter(problem: Problem | Update) -> None:
    check_backend(problem.backend)
    if problem.activation not in (None, "silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {problem.activation!r}")
    x = problem.x
    weight = check_tensor("weight", problem.weight, FLOATS, x.device)
    check_rank("weight", weight, "[D, W]", 2)
    check_shape("weight", weight, "[D, W]", (x.shape[-1], weight.shape[1]))
    if weight.shape[1] == 0:
        raise ValueError(f"weight must have shape [D, W] with a positive W, got {list(weight.shape)}")
    if problem.bias is not None:
        check_shape("bias", check_tensor("bias", problem.bias, FLOATS, x.device), "[D]", (x.shape[-1],))


def _check_state(name: str, problem: Problem | Update, count: int | None) -> None:
    """A state for each of `count` sequences, or a pool of any size with None."""
    state = check_tensor(name, problem.state, FLOATS, problem.x.device)
    axes, (channels, width) = "[slots, D, L]" if count is None else "[N, D, L]", problem.weight.shape
    check_rank(name, state, axes, 3)
    check_shape(name, state, axes, (state.shape[0] if count is None else count, channels, state.shape[2]))
    if state.shape[2] < width - 1:
        raise ValueError(f"{name} must have shape {axes} with L >= W - 1 = {width - 1}, got {list(state.shape)}")


def check(problem: Problem) -> Problem:
    x, offsets = check_tensor("x", problem.x, FLOATS), problem.cu_seqlens
    check_rank("x", x, "[B, T, D]", 3)
    _check_filter(problem)
    if not isinstance(problem.output_final_state, int):
        raise TypeError(f"output_final_state must be True or False, got {type(problem.output_final_state).__name__}")
    if offsets is not None:
        check_packing(offsets, x)
    if problem.state is not None:
        _check_state("initial_state", problem, problem.sequences)
    return problem


def check_update(update: Update) -> Update:
    x, slots = check_tensor("x", update.x, FLOATS), update.slots
    if x.dim() != 2:
        check_rank("x", x, "[N, D] or [N, T, D]", 3)
    _check_filter(update)
    if update.cu_seqlens is not None:
        check_packing(update.cu_seqlens, as_rows(update, x))
    _check_state("state", update, update.sequences if slots is None else None)
    check_writable("state", update.state)
    if slots is not None:
        check_slot_tensors(slots, update.sequences, x.device)
    tokens = as_rows(update, x).shape[1] if update.cu_seqlens is None else 0
    check_drafts(update.drafts, update.state, update.sequences, tokens)
    refuse_gradients("the update", update[:4], ", or use causal_conv1d")
    return update
