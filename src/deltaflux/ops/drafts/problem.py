"""How a call describes its draft tokens, and the validation of that."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.runtime.checks import FLOATS, INDICES, check_rank, check_shape, check_tensor, check_writable
from deltaflux.runtime.in_place import refuse_gradients
from deltaflux.runtime.pools import Slots, as_slots

MOST_DRAFTS = 64
"""The tokens that a draft builds on are the bits of an int64."""
UNLIMITED = 2**31 - 1

TOO_MANY = "a sequence has more draft tokens than its cache or the columns of drafts allow"
BAD_PARENTS = "drafts.parents must name an earlier token of the sequence, or be -1"
BAD_STEP_SLOTS = "drafts.slots must be less than the number of slots"
BAD_COUNTS = "an accepted count must lie between 0 and the number of drafts that were kept"


class Drafts(NamedTuple):
    """Marks a call's tokens as drafts: a sequence may have several, and they do not advance its state.

    D is the most drafts of a sequence, up to 64. Columns past a sequence's length are ignored.

    Attributes:
        parents: [N, D] int32 or int64, for trees: the earlier token that each follows, or -1 for the sequence's
            state. The first column is ignored. None is a chain.
        slots: [N, D], the slot that takes the state after each token, or padding for none.
        states: the pool of those slots, in which only negative indices are padding. None is the call's own.
        resume: [N], the counts that were accepted from the last call with these `slots`. A sequence starts from
            `slots[n, resume[n] - 1]`, or with 0 from its own slot. It needs `states=None`.
    """

    parents: Tensor | None = None
    slots: Tensor | None = None
    states: Tensor | None = None
    resume: Tensor | None = None

    def pool(self, state: Tensor) -> Tensor | None:
        """What takes the steps of a call on `state`, if anything does."""
        return None if self.slots is None else state if self.states is None else self.states


SCHEMA = "Tensor? parents, Tensor? step_slots, Tensor(s!)? step_states, Tensor? resume"


class Bounds(NamedTuple):
    """What the values in `Drafts` are held to."""

    width: int  # The most tokens of a sequence.
    padding: int  # Among the slots of the steps,
    size: int  # which end here.


def draft_fields(drafts: Any, state: object) -> tuple[Any, ...]:
    """The argument `drafts` as an operator takes it. A call that is given one tensor twice cannot be replayed."""
    if drafts is None:
        return None, None, None, None
    if not isinstance(drafts, Drafts):
        raise TypeError(f"drafts must be a Drafts or None, got {type(drafts).__name__}")
    return drafts.parents, drafts.slots, None if drafts.states is state else drafts.states, drafts.resume


def own_slots(state_indices: Any) -> Slots:
    """The argument `state_indices` of a call in which a sequence keeps its slot."""
    slots = as_slots(state_indices)
    if slots.write is not None:
        raise ValueError("state_indices.write must be None with drafts or a cache, got a tensor")
    return slots


def find_bounds(drafts: Drafts, state: Tensor, padding: int, width: int = UNLIMITED) -> Bounds:
    for table in (drafts.parents, drafts.slots):
        width = width if table is None else min(width, table.shape[1])
    return Bounds(width, padding, state.shape[0]) if drafts.states is None else Bounds(width, -1, len(drafts.states))


def check_drafts(drafts: Drafts, state: Tensor, sequences: int, tokens: int, width: int = UNLIMITED) -> None:
    """`tokens` are those of each sequence, or 0 if they are packed, and `width` is the most that a cache takes."""
    columns = None
    for name, table in (("drafts.parents", drafts.parents), ("drafts.slots", drafts.slots)):
        if table is not None:
            check_rank(name, check_tensor(name, table, INDICES, state.device), "[N, D]", 2)
            columns = table.shape[1] if columns is None else columns
            check_shape(name, table, "[N, D]", (sequences, columns))
            if not 0 < columns <= MOST_DRAFTS:
                raise ValueError(f"{name} must have 1 to {MOST_DRAFTS} columns, got {columns}")
            width = min(width, columns)
    if tokens > width:
        raise ValueError(f"{TOO_MANY}, {width}, got T = {tokens}")
    if drafts.slots is None and (drafts.states is not None or drafts.resume is not None):
        raise ValueError("drafts.states and drafts.resume need drafts.slots, got None")
    if drafts.states is not None:
        states = check_tensor("drafts.states", drafts.states, FLOATS, state.device)
        check_shape("drafts.states", states, "[slots, ...] like the state", (*states.shape[:1], *state.shape[1:]))
        check_writable("drafts.states", states)
        refuse_gradients("a call with drafts", (states,))
        if drafts.resume is not None:
            raise ValueError("drafts.resume reads the call's own pool, so drafts.states must be None, got a tensor")
    if drafts.resume is not None:
        check_counts("drafts.resume", drafts.resume, sequences, state.device)


def check_counts(name: str, counts: object, sequences: int, device: torch.device) -> None:
    check_shape(name, check_tensor(name, counts, INDICES, device), "[N]", (sequences,))
