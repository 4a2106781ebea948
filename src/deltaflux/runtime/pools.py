"""Where sequences find their states in a pool, and where they leave them: the public types, and the `torch` path."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.runtime.checks import INDICES, check_rank, check_shape, check_tensor

CHECKPOINT_STEP = 64


class Slots(NamedTuple):
    """The slots of a batch in a pool of states. One serves every layer, for the rule and for the convolution.

    An index up to `padding` names no slot. A sequence with none to read starts from zeros, and one with none to write
    leaves no state. One with neither is padding: it gives zeros, whatever its inputs are.

    Several sequences may read one slot, but one that a sequence writes no other may read or write.

    Attributes:
        read: [N] int32 or int64, the slot that each sequence starts from.
        write: [N], the slot that takes its last state. None writes back to `read`.
        fresh: [N] bool, whether it starts from zeros, whatever its slot holds.
        padding: the highest index that names no slot.
    """

    read: Tensor
    write: Tensor | None = None
    fresh: Tensor | None = None
    padding: int = -1


class Checkpoints(NamedTuple):
    """States to keep from within a prefill.

    Attributes:
        states: [rows, HV, K, V] float32, which takes them. It may be the call's own `state`.
        tokens: [N] or [N, M] int32 or int64. Each is a multiple of 64 up to the sequence's length, and asks for the
            state after that many of its tokens in this call. They rise along a row, which zeros then fill up.
        slots: shaped like `tokens`, the row that takes each state, or a negative number for none. None counts from 0
            through all of `tokens`.
    """

    states: Tensor
    tokens: Tensor
    slots: Tensor | None = None


def as_slots(state_indices: Any) -> Slots:
    """The argument `state_indices` in full. If that is None, so is `read`."""
    if not isinstance(state_indices, Slots):
        return Slots(state_indices)
    if state_indices.read is None:
        raise TypeError("state_indices.read must be a tensor, got NoneType")
    # A call that is given one tensor twice cannot be replayed.
    return state_indices._replace(write=None) if state_indices.write is state_indices.read else state_indices


def checkpoint_fields(checkpoints: Any, state: object) -> tuple[Any, ...]:
    """The argument `checkpoints` as an operator takes it, where states of None are the call's own."""
    if checkpoints is None:
        return None, None, None
    if not isinstance(checkpoints, Checkpoints):
        raise TypeError(f"checkpoints must be a Checkpoints or None, got {type(checkpoints).__name__}")
    if checkpoints.states is None or checkpoints.tokens is None:
        raise TypeError("checkpoints.states and checkpoints.tokens must be tensors, got None")
    return None if checkpoints.states is state else checkpoints.states, checkpoints.tokens, checkpoints.slots


def check_stop_tensors(tokens: object, slots: object, device: torch.device) -> Tensor:
    """The tokens and slots of `Checkpoints`. Returns the tokens."""
    stops = check_tensor("checkpoints.tokens", tokens, INDICES, device)
    if stops.dim() != 2:
        check_rank("checkpoints.tokens", stops, "[N] or [N, M]", 1)
    if slots is not None:
        rows = check_tensor("checkpoints.slots", slots, INDICES, device)
        check_shape("checkpoints.slots", rows, "[N] or [N, M]", tuple(stops.shape))
    return stops


def check_slot_tensors(slots: Slots, sequences: int, device: torch.device) -> None:
    """`runtime.sequences.check_slots` checks their values."""
    check_shape("state_indices", check_tensor("state_indices", slots.read, INDICES, device), "[N]", (sequences,))
    for name, x, dtypes in (("write", slots.write, INDICES), ("fresh", slots.fresh, (torch.bool,))):
        if x is not None:
            name = f"state_indices.{name}"
            check_shape(name, check_tensor(name, x, dtypes, device), "[N]", (sequences,))
    if isinstance(slots.padding, bool) or not isinstance(slots.padding, (int, torch.SymInt)):
        raise TypeError(f"state_indices.padding must be an integer, got {type(slots.padding).__name__}")
    if slots.padding < -1:
        raise ValueError(f"state_indices.padding must be at least -1, got {slots.padding}")


def slot_arguments(slots: Slots | None, size: int) -> tuple[Any, ...]:
    """A kernel's arguments for `device.pools.find_route`, in a pool of this size."""
    if slots is None:
        return None, 0, None, 0, None, 0, 0
    read, write, fresh, padding = slots
    writes = (None, 0) if write is None else (write, write.stride(0))
    return read, read.stride(0), *writes, None if fresh is None else fresh.contiguous(), padding, size


def stop_arguments(checkpoints: Checkpoints | None) -> tuple[Any, ...]:
    """A kernel's arguments for `device.pools.next_checkpoint`."""
    if checkpoints is None:
        return None, None, 0, 0
    states, tokens, slots = checkpoints
    return tokens.contiguous(), None if slots is None else slots.contiguous(), tokens.shape[1:].numel(), len(states)


class Routes(NamedTuple):
    """[N] each. A slot of -1 is none."""

    source: Tensor
    target: Tensor
    padding: Tensor


def resolve(slots: Slots, size: int) -> Routes:
    """An index beyond the pool counts as none, so that nothing goes wrong before its assertion is seen."""
    read, write = slots.read.long(), (slots.read if slots.write is None else slots.write).long()
    source, target = (torch.where((x > slots.padding) & (x < size), x, -1) for x in (read, write))
    padding = (source < 0) & (target < 0)
    return Routes(source if slots.fresh is None else source.masked_fill(slots.fresh, -1), target, padding)


def resolve_checkpoints(checkpoints: Checkpoints, padding: Tensor | None) -> tuple[Tensor, Tensor]:
    """The tokens and the rows as [N, M], with 0 and -1 where there is none. Padding has none."""
    tokens = (checkpoints.tokens if checkpoints.tokens.dim() == 2 else checkpoints.tokens[:, None]).long()
    rows = torch.arange(tokens.numel(), device=tokens.device) if checkpoints.slots is None else checkpoints.slots
    tokens = tokens if padding is None else tokens.masked_fill(padding[:, None], 0)
    return tokens, torch.where(tokens > 0, rows.long().reshape(tokens.shape).clamp(min=-1), -1)


def read_states(pool: Tensor, source: Tensor) -> Tensor:
    """A copy of each slot, or zeros for none."""
    if len(pool) == 0:
        return pool.new_zeros(len(source), *pool.shape[1:])
    absent = (source < 0).view(-1, *[1] * (pool.dim() - 1))
    return pool.index_select(0, source.clamp(min=0)).masked_fill_(absent, 0)


def write_states(pool: Tensor, target: Tensor, states: Tensor) -> None:
    """Leaving out those with no slot would need a read on the host, so each repeats one that has, if there is any."""
    if len(pool) > 0 and len(target) > 0:
        live = (target >= 0) & (target < len(pool))
        row = torch.where(live, torch.arange(len(target), device=target.device), live.int().argmax())
        written = torch.where(live.any(), states.index_select(0, row).to(pool.dtype), pool[:1])
        pool.index_copy_(0, torch.where(live, target, 0)[row], written)
