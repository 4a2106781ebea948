"""A cache's log inside kernels, and the kernels that flush and commit it."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from deltaflux.device.pools import find_route
from deltaflux.ops.delta_rule.log import MARK_ROWS, Log, Upkeep
from deltaflux.ops.delta_rule.portable.tokens import (
    POOL_AXES,
    is_dense,
    load_state,
    state_arguments,
    store_state,
    tile_indices,
    tile_pointers,
    update,
    warp_configs,
)
from deltaflux.ops.drafts.portable import BAD_COUNTS, BAD_STATE_SLOTS
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch

_MARK_ROWS = tl.constexpr(MARK_ROWS)
_BLOCK = tl.constexpr(512)
_INDICES = ("reads", "read_stride", "padding", "pool_size")


class Ring(NamedTuple):
    """A program's share of a slot's entries."""

    keys: tl.tensor
    updates: tl.tensor
    decays: tl.tensor
    marks: tl.tensor
    key: tl.tensor
    value: tl.tensor


@triton.jit
def find_ring(
    log: tl.tuple, slot: tl.tensor, head: tl.tensor, part: tl.tensor, SIZES: tl.constexpr, TILE: tl.constexpr
) -> Ring:
    key, value = tile_indices(part, TILE)
    row = slot * (SIZES[2] * SIZES[4]) + head
    keys = log[0] + (slot * (SIZES[2] * SIZES[3]) + head // (SIZES[4] // SIZES[3])) * SIZES[0]
    marks = log[3] + (slot * SIZES[4] + head) * SIZES[5] + part * (TILE[1] // _MARK_ROWS)
    return Ring(keys, log[1] + row * SIZES[1], log[2] + row, marks, key, value)


@triton.jit
def unpack(mark: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Start, pending and drafted."""
    return mark & 255, mark >> 8 & 255, mark >> 16


@triton.jit
def _pack(mark: tl.tuple) -> tl.tensor:
    return mark[0] | mark[1] << 8 | mark[2] << 16


@triton.jit
def write_mark(ring: Ring, part: tl.tensor, mark: tl.tuple, live: tl.tensor, V: tl.constexpr) -> None:
    copy = tl.arange(0, ring.value.shape[1] // _MARK_ROWS)
    tl.store(ring.marks + copy, _pack(mark), mask=part * ring.value.shape[1] + copy * _MARK_ROWS < tl.where(live, V, 0))


@triton.jit
def _entry(ring: Ring, number: tl.tensor, SIZES: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pointers to the key, the update and the decay of an entry, whose number may have gone once around."""
    entry = tl.where(number < SIZES[2], number, number - SIZES[2])
    keys = ring.keys + entry * (SIZES[3] * SIZES[0]) + ring.key
    return keys, ring.updates + entry * (SIZES[4] * SIZES[1]) + ring.value, ring.decays + entry * SIZES[4]


@triton.jit
def catch_up(
    tile: tl.tensor, ring: Ring, start: tl.tensor, pending: tl.tensor, SIZES: tl.constexpr, STAGES: tl.constexpr
) -> tl.tensor:
    """Apply the pending entries, with STAGES - 1 of them on their way from memory."""
    for number in tl.range(start, start + pending, num_stages=STAGES):
        keys, updates, decay = _entry(ring, number, SIZES)
        k = tl.load(keys, mask=ring.key < SIZES[0], other=0.0)
        tile = update(tile, k, tl.load(updates, mask=ring.value < SIZES[1], other=0.0), tl.load(decay))
    return tile


@triton.jit
def append(ring: Ring, number: tl.tensor, entry: tl.tuple, writes: tl.tuple, SIZES: tl.constexpr) -> None:
    """`writes` say whether this program writes the key, the update and the decay."""
    keys, updates, decay = _entry(ring, number, SIZES)
    tl.store(keys, entry[0], mask=ring.key < tl.where(writes[0], SIZES[0], 0))
    tl.store(updates, entry[1], mask=ring.value < tl.where(writes[1], SIZES[1], 0))
    tl.store(decay, entry[2], mask=writes[2])


@triton.jit
def _named_before(reads: tl.tensor, stride: tl.tensor, sequence: tl.tensor, slot: tl.tensor) -> tl.tensor:
    count = 0
    if reads is not None:
        for first in range(0, sequence, _BLOCK):
            n = first + tl.arange(0, _BLOCK)
            count += tl.sum((tl.load(reads + n * stride, mask=n < sequence, other=-1) == slot).to(tl.int32), 0)
    return count > 0


@triton.jit(do_not_specialize=(*_INDICES, *(f"state{axis}" for axis in POOL_AXES)))
def triton_flush_log(
    keys: tl.tensor,
    updates: tl.tensor,
    decays: tl.tensor,
    marks: tl.tensor,
    reads: tl.tensor,
    read_stride: tl.int64,
    padding: tl.int64,
    pool_size: tl.int64,
    state: tl.tensor,
    state_slot: tl.int64,
    state_head: tl.int64,
    state_value: tl.int64,
    state_key: tl.int64,
    SIZES: tl.constexpr,
    V_FIRST: tl.constexpr,
    DENSE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (SIZES[1] + TILE[1] - 1) // TILE[1]
    chain, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    sequence, head = chain // SIZES[4], chain % SIZES[4]
    route = find_route((reads, read_stride, None, 0, None, padding, pool_size), sequence)
    ring = find_ring((keys, updates, decays, marks), route.target, head, part, SIZES, TILE)
    start, pending, drafted = unpack(tl.load(ring.marks, mask=~route.padding, other=0))
    if pending > 0:  # noqa: SIM102
        if not _named_before(reads, read_stride, sequence, route.target):
            pool = (state, state_slot, state_head, state_value, state_key)
            place = tile_pointers(pool, route.target, head, part, SIZES[0], SIZES[1], V_FIRST, DENSE, TILE)
            store_state(place, catch_up(load_state(place, TILE), ring, start, pending, SIZES, 5))
            write_mark(ring, part, ((start + pending) % SIZES[2], 0, drafted), True, SIZES[1])
    tl.device_assert(route.valid, BAD_STATE_SLOTS)


@triton.jit
def _move(x: tl.tensor, source: tl.tensor, target: tl.tensor, size: tl.tensor) -> None:
    """Copy a row. A thread takes the same places in every row, so moves keep their order."""
    for first in range(0, size, 4 * _BLOCK):
        place = first + tl.arange(0, 4 * _BLOCK)
        tl.store(x + target * size + place, tl.load(x + source * size + place, mask=place < size), mask=place < size)


@triton.jit(do_not_specialize=(*_INDICES, "accepted", "accepted_stride"))
def triton_commit_log(
    keys: tl.tensor,
    updates: tl.tensor,
    decays: tl.tensor,
    marks: tl.tensor,
    reads: tl.tensor,
    read_stride: tl.int64,
    padding: tl.int64,
    pool_size: tl.int64,
    paths: tl.tensor,
    accepted: tl.tensor,
    accepted_stride: tl.int64,
    SIZES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes a sequence. It moves the drafts on the accepted path to the front, where they become pending."""
    route = find_route((reads, read_stride, None, 0, None, padding, pool_size), tl.program_id(0))
    count = tl.where(route.padding, 0, tl.load(accepted + tl.program_id(0) * accepted_stride))
    slot, copies = route.target, tl.where(route.padding, 0, SIZES[4] * SIZES[5])
    start, pending, drafted = unpack(tl.load(marks + slot * copies, mask=~route.padding, other=0))
    path = tl.load(paths + slot * WIDTH + count - 1, mask=(count > 0) & (count <= WIDTH), other=0)
    valid, first = (count >= 0) & (count <= drafted), start + pending
    for token in range(tl.where(valid, count, 0).to(tl.int32)):
        if path >> token & 1:
            if start + pending < first + token:
                source = slot * SIZES[2] + (first + token) % SIZES[2]
                target = slot * SIZES[2] + (start + pending) % SIZES[2]
                _move(keys, source, target, SIZES[3] * SIZES[0])
                _move(updates, source, target, SIZES[4] * SIZES[1])
                _move(decays, source, target, SIZES[4])
            pending += 1
    tl.debug_barrier()  # Every thread has read the mark.
    for block in range(0, copies, _BLOCK):
        copy = block + tl.arange(0, _BLOCK)
        tl.store(marks + slot * copies + copy, _pack((start, pending, 0)), mask=copy < copies)
    tl.device_assert(route.valid, BAD_STATE_SLOTS)
    tl.device_assert(valid, BAD_COUNTS)


def sizes(log: Log) -> tuple[int, ...]:
    """SIZES: K, V, the ring's capacity, H, HV, and the copies of a head's mark."""
    (_, capacity, key_heads, keys), (_, _, heads, values) = log.keys.shape, log.updates.shape
    return keys, values, capacity, key_heads, heads, log.marks.shape[2]


def _first_arguments(call: Upkeep) -> tuple[Any, ...]:
    reads = call.state_indices
    return *call.log[:4], reads, 0 if reads is None else reads.stride(0), call.padding, len(call.state)


def plan_flush(call: Upkeep, gpu: Gpu) -> list[Launch]:
    keys, values, *_ = sizes(call.log)
    config = warp_configs(keys, call.state_v_first)[-1]
    launch = Launch(
        triton_flush_log,
        programs=call.sequences * call.state.shape[1] * -(-values // config.values),
        arguments=(*_first_arguments(call), *state_arguments(call.state, call.state_v_first)),
        constants=(sizes(call.log), call.state_v_first, is_dense(call.state), config.tile(keys)),
        warps=config.warps,
        asserts=True,
        fused=False,
    )
    return [launch]


def plan_commit(call: Upkeep, gpu: Gpu) -> list[Launch]:
    assert call.accepted is not None
    arguments = (*_first_arguments(call), call.paths, call.accepted, call.accepted.stride(0))
    return [
        Launch(triton_commit_log, call.sequences, arguments, (sizes(call.log), call.log.width), warps=4, asserts=True)
    ]
