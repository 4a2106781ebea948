"""Drafts inside Triton kernels, and the kernel that commits them. A bad index reaches no memory."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.pools import Route, find_route
from deltaflux.ops.drafts import problem
from deltaflux.ops.drafts.api import Commit
from deltaflux.ops.drafts.problem import Bounds, Drafts
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.guard import SLOT_NAMES
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.pools import slot_arguments
from deltaflux.runtime.sequences import BAD_SLOTS

DRAFT_NAMES = ("parents", "parent_stride", "step_slots", "step_stride", "counts", "width", "step_padding", "step_pool")
"""The names of `draft_arguments`, none of which may be compiled in."""
BAD_COUNTS, BAD_STATE_SLOTS = tl.constexpr(problem.BAD_COUNTS), tl.constexpr(BAD_SLOTS)
_TOO_MANY, _BAD_PARENTS = tl.constexpr(problem.TOO_MANY), tl.constexpr(problem.BAD_PARENTS)
_BAD_STEP_SLOTS, _MOST_DRAFTS = tl.constexpr(problem.BAD_STEP_SLOTS), tl.constexpr(problem.MOST_DRAFTS)
_BLOCK = 2048


def draft_arguments(drafts: Drafts, bounds: Bounds) -> tuple[Any, ...]:
    """What the functions here take as `drafts`."""
    tables = [x if x is None or x.stride(1) == 1 else x.contiguous() for x in drafts[:2]]
    strided = [item for x in tables for item in (x, 0 if x is None else x.stride(0))]
    return *strided, None if drafts.resume is None else drafts.resume.contiguous(), *bounds


@triton.jit
def step_slot(drafts: tl.tuple, sequence: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The int64 slot for the state after a token, or -1."""
    inside = (token >= 0) & (token < drafts[5])
    slot = tl.load(drafts[2] + sequence * drafts[3] + token, mask=inside, other=-1).to(tl.int64)
    return tl.where((slot > drafts[6]) & (slot < drafts[7]), slot, -1)


@triton.jit
def first_slot(drafts: tl.tuple, sequence: tl.tensor, route: Route) -> tl.tensor:
    """The slot that a sequence starts from, or -1 for zeros."""
    if drafts[4] is None:
        return route.source
    else:
        count = tl.load(drafts[4] + sequence)
        return tl.where((count != 0) & (route.source >= 0), step_slot(drafts, sequence, count - 1), route.source)


@triton.jit
def parent_of(drafts: tl.tuple, sequence: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The token before, or -1."""
    if drafts[0] is None:
        return token - 1
    else:
        parent = tl.load(drafts[0] + sequence * drafts[1] + token, mask=token < drafts[5], other=token)
        return tl.minimum(tl.maximum(parent, -1), token - 1).to(tl.int32)


@triton.jit
def path_to(drafts: tl.tuple, sequence: tl.tensor, token: tl.tensor) -> tl.tensor:
    """A bit for the token and for each that it builds on. Token -1 has none."""
    path = tl.zeros([], tl.int64)
    while token >= 0:
        path |= tl.full([], 1, tl.int64) << (token & (_MOST_DRAFTS - 1))
        token = parent_of(drafts, sequence, token)
    return path


@triton.jit
def assert_drafts(drafts: tl.tuple, sequence: tl.tensor, route: Route, length: tl.tensor) -> None:
    """One program of each sequence calls it."""
    length = tl.where(route.padding, 0, length)
    tl.device_assert(length <= drafts[5], _TOO_MANY)
    token = tl.arange(0, _MOST_DRAFTS)
    inside = token < tl.minimum(length, drafts[5])
    if drafts[0] is not None:
        parent = tl.load(drafts[0] + sequence * drafts[1] + token, mask=inside & (token > 0), other=-1)
        tl.device_assert((parent >= -1) & (parent < token), _BAD_PARENTS)
    if drafts[2] is not None:
        slot = tl.load(drafts[2] + sequence * drafts[3] + token, mask=inside, other=-1)
        tl.device_assert(slot < drafts[7], _BAD_STEP_SLOTS)
    if drafts[4] is not None:
        tl.device_assert((route.source < 0) | (first_slot(drafts, sequence, route) >= 0), BAD_COUNTS)


@triton.jit
def _in_slot(
    pool: tl.tensor, start: tl.tensor, place: tl.tensor, SHAPE: tl.constexpr, STRIDES: tl.constexpr
) -> tl.tensor:
    """Pointers to elements of the slot that starts at `start`. Without strides it is dense and aligned."""
    if STRIDES is None:
        return tl.multiple_of(pool + start, 16) + place
    else:
        place = place.to(tl.int64)
        outer, middle, inner = place // (SHAPE[1] * SHAPE[2]), place // SHAPE[2] % SHAPE[1], place % SHAPE[2]
        return pool + start + outer * STRIDES[0] + middle * STRIDES[1] + inner * STRIDES[2]


@triton.jit(do_not_specialize=("state", "state_slot", "steps", "steps_slot", *SLOT_NAMES, *DRAFT_NAMES))
def triton_commit_steps(
    state: tl.tensor,
    state_slot: tl.int64,
    steps: tl.tensor,
    steps_slot: tl.int64,
    reads: tl.tensor,
    read_stride: tl.int64,
    writes: tl.tensor,
    write_stride: tl.int64,
    fresh: tl.tensor,
    padding: tl.int64,
    pool_size: tl.int64,
    parents: tl.tensor,
    parent_stride: tl.int64,
    step_slots: tl.tensor,
    step_stride: tl.int64,
    counts: tl.tensor,
    width: tl.int32,
    step_padding: tl.int64,
    step_pool: tl.int64,
    SHAPE: tl.constexpr,
    STATE_STRIDES: tl.constexpr,
    STEP_STRIDES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2]
    PARTS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    sequence, place = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * BLOCK + tl.arange(0, BLOCK)
    route = find_route((reads, read_stride, writes, write_stride, fresh, padding, pool_size), sequence)
    drafts = (parents, parent_stride, step_slots, step_stride, counts, width, step_padding, step_pool)
    count = tl.where(route.padding, 0, tl.load(counts + sequence))
    slot = step_slot(drafts, sequence, count - 1)
    source = _in_slot(steps, slot * steps_slot, place, SHAPE, STEP_STRIDES)
    x = tl.load(source, mask=place < tl.where(slot >= 0, SIZE, 0), other=0.0)
    end = tl.where((route.target >= 0) & ((slot >= 0) | (route.source < 0)), SIZE, 0)
    tl.store(_in_slot(state, route.target * state_slot, place, SHAPE, STATE_STRIDES), x, mask=place < end)
    tl.device_assert(route.valid, BAD_STATE_SLOTS)
    tl.device_assert((count == 0) | (slot >= 0), BAD_COUNTS)


def _strides(pool: Tensor) -> tuple[int, ...] | None:
    dense = pool[:1].is_contiguous() and pool.data_ptr() % 16 == 0 and pool.stride(0) * pool.element_size() % 16 == 0
    return None if dense else pool.stride()[1:]


def plan_commit(commit: Commit, gpu: Gpu) -> list[Launch]:
    state, steps = commit.state, commit.state if commit.step_states is None else commit.step_states
    order = sorted(range(1, state.dim()), key=state.stride, reverse=True)
    ordered = [x.permute(0, *order) if x.dim() == 4 else x.permute(0, *order)[:, None] for x in (state, steps)]
    shape = tuple(ordered[0].shape[1:])
    indices = draft_arguments(commit.drafts._replace(resume=commit.accepted), commit.bounds)
    launch = Launch(
        triton_commit_steps,
        programs=len(commit.accepted) * -(-math.prod(shape) // _BLOCK),
        arguments=(state, state.stride(0), steps, steps.stride(0), *slot_arguments(commit.slots, len(state)), *indices),
        constants=(shape, *map(_strides, ordered), _BLOCK),
        warps=4,
        asserts=True,
    )
    return [launch]
