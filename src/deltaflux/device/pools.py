"""Where a program finds its sequence's state, and where it leaves it and its checkpoints.

There are only scalar and pointwise operations here, so Gluon kernels can call these too. A bad index reaches no memory,
and `runtime.guard` reports it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from deltaflux.device.states import state_pointers
from deltaflux.runtime.pools import CHECKPOINT_STEP

NEVER = tl.constexpr(2**31 - 1)
CHECKPOINT_UNIT = tl.constexpr(CHECKPOINT_STEP)


class Route(NamedTuple):
    source: tl.tensor  # An int64 slot, or -1 for a zero state.
    target: tl.tensor  # An int64 slot, or -1 for none.
    padding: tl.tensor  # It has neither slot, and its inputs must not reach its output.
    valid: tl.tensor  # If not, it counts as padding.


class Checkpoint(NamedTuple):
    token: tl.tensor  # The int32 number of the sequence's tokens before it, or NEVER.
    row: tl.tensor  # int64
    cursor: tl.tensor  # Where the search for the next one starts.


@triton.jit
def find_route(slots: tl.tuple, sequence: tl.tensor) -> Route:
    """`slots` are `runtime.pools.slot_arguments`. Without indices, a sequence's slot is its own number."""
    read = tl.cast(sequence, tl.int64)
    if slots[0] is None:
        return Route(read, read, read != read, read == read)
    else:
        padding, size = slots[5], slots[6]
        read = tl.load(slots[0] + sequence * slots[1]).to(tl.int64)
        write = read if slots[2] is None else tl.load(slots[2] + sequence * slots[3]).to(tl.int64)
        valid = (read < size) & (write < size)
        source, target = tl.where(valid & (read > padding), read, -1), tl.where(valid & (write > padding), write, -1)
        neither = (source < 0) & (target < 0)
        if slots[4] is not None:
            source = tl.where(tl.load(slots[4] + sequence) != 0, -1, source)
        return Route(source, target, neither, valid)


@triton.jit
def load_checkpoint(stops: tl.tuple, place: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An unchecked token and row. `stops` are `runtime.pools.stop_arguments`."""
    row = place if stops[1] is None else tl.load(stops[1] + place)
    return tl.load(stops[0] + place), row.to(tl.int64)


@triton.jit
def next_checkpoint(stops: tl.tuple, sequence: tl.tensor, cursor: tl.tensor, after: tl.tensor) -> Checkpoint:
    """A sequence's first checkpoint that lies beyond `after` tokens. The first search has the cursor 0."""
    cursor += sequence * 0
    token, row = sequence * 0 + NEVER, sequence.to(tl.int64)
    while (cursor < stops[2]) & (token == NEVER):
        wanted, row = load_checkpoint(stops, sequence * stops[2] + cursor)
        usable = (wanted > after) & (wanted < NEVER) & (wanted % CHECKPOINT_UNIT == 0) & (row >= 0) & (row < stops[3])
        token = tl.where(usable, wanted, NEVER).to(tl.int32)
        cursor += 1
    return Checkpoint(token, row, cursor)


@triton.constexpr_function
def stride_unit(size: int) -> int:
    """The alignment of dense matrices of `size` elements, up to the 16 bytes of four float32."""
    return min(size & -size, 4)


@triton.jit
def slot_pointers(
    states: tl.tensor,
    stride: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    value: tl.tensor,
    key: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    V_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`state_pointers` in one slot, of which -1 has none. The stride counts `stride_unit`s."""
    pointers, inside = state_pointers(states + slot * stride * stride_unit(K * V), head, value, key, K, V, V_FIRST)
    return pointers, inside & (slot >= 0)
