"""Commit drafts whose states were written to slots of their own."""

from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.drafts import generic
from deltaflux.ops.drafts.problem import (
    Bounds,
    Drafts,
    check_counts,
    check_drafts,
    draft_fields,
    find_bounds,
    own_slots,
)
from deltaflux.runtime import in_place
from deltaflux.runtime.checks import FLOATS, check_tensor, check_writable
from deltaflux.runtime.dispatch import check_backend
from deltaflux.runtime.pools import Routes, Slots, check_slot_tensors, read_states, write_states
from deltaflux.runtime.sequences import check_slots


class Commit(NamedTuple):
    state: Tensor
    accepted: Tensor
    step_slots: Tensor
    step_states: Tensor | None
    state_indices: Tensor | None
    fresh: Tensor | None
    padding: int
    backend: str | None

    @property
    def slots(self) -> Slots | None:
        return None if self.state_indices is None else Slots(self.state_indices, None, self.fresh, self.padding)

    @property
    def drafts(self) -> Drafts:
        return Drafts(None, self.step_slots, self.step_states)

    @property
    def bounds(self) -> Bounds:
        return find_bounds(self.drafts, self.state, self.padding)

    def routes(self) -> Routes:
        return generic.find_routes(self.slots, self.state)


def _check(commit: Commit) -> Commit:
    check_backend(commit.backend)
    state = check_tensor("state", commit.state, FLOATS)
    if state.dim() not in (3, 4):
        raise ValueError(f"state must be a pool of the delta rule or of the convolution, got shape {list(state.shape)}")
    check_writable("state", state)
    in_place.refuse_gradients("commit_drafts", (state,))
    if commit.step_slots is None:
        raise ValueError("commit_drafts needs drafts.slots, got None")
    sequences = count_sequences(commit.slots, state)
    check_counts("accepted", commit.accepted, sequences, state.device)
    check_drafts(commit.drafts, state, sequences, 0)
    return commit


def count_sequences(slots: Slots | None, pool: Tensor) -> int:
    """N for a call without tokens, whose slots this checks."""
    if slots is None:
        return pool.shape[0]
    sequences = slots.read.numel() if isinstance(slots.read, Tensor) else 0
    check_slot_tensors(slots, sequences, pool.device)
    return sequences


def _check_values(commit: Commit) -> None:
    if commit.slots is not None:
        check_slots(commit.slots, len(commit.state))
    generic.check_accepted(commit.step_slots, commit.accepted, commit.bounds, commit.routes().padding)


def _run_torch(commit: Commit) -> None:
    routes, source = commit.routes(), generic.accepted_slots(commit.step_slots, commit.accepted, commit.bounds)
    states = read_states(commit.state if commit.step_states is None else commit.step_states, source)
    write_states(commit.state, torch.where((source >= 0) | (routes.source < 0), routes.target, -1), states)


_commit = in_place.register(
    in_place.InPlace(
        name="commit_drafts",
        schema="Tensor(a!) state, Tensor accepted, Tensor step_slots, Tensor? step_states, Tensor? state_indices, "
        "Tensor? fresh, SymInt padding, str? backend",
        problem=Commit,
        check=_check,
        check_values=_check_values,
        limit=lambda commit, backend: None,
        is_empty=lambda commit: commit.state.numel() == 0 or commit.accepted.numel() == 0,
        run_torch=_run_torch,
        planners={"triton": f"{__package__}.portable:plan_commit", "cpu": f"{__package__}.cpu:plan_commit"},
    )
)


def commit_drafts(
    state: Tensor,
    accepted: Tensor,
    drafts: Drafts,
    *,
    state_indices: Tensor | Slots | None = None,
    backend: str | None = None,
) -> None:
    """Copy the state after each sequence's last accepted draft to the sequence's own slot.

    Args:
        state, drafts, state_indices: those of the call that verified the drafts, of `decode_gated_delta_rule` or of
            `causal_conv1d_update`.
        accepted: [N] int32 or int64, one more than the number of the last accepted token, which in a chain is their
            count. 0 accepts none.
    """
    read, _, fresh, padding = own_slots(state_indices)
    _, slots, states, _ = draft_fields(drafts, state)
    _commit((state, accepted, slots, states, read, fresh), (padding, backend))
