"""The update by a few tokens, and by drafts. A program holds the whole state of some channels in registers."""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import sigmoid
from deltaflux.device.pools import find_route
from deltaflux.device.sequences import sequence_bounds
from deltaflux.ops.causal_conv.portable import forward
from deltaflux.ops.causal_conv.portable.rows import (
    address,
    convolve,
    describe,
    fetch,
    filter_arguments,
    find_state,
    halvings,
    load_filter,
    padded,
    slide,
    split_columns,
    state_order,
    unpack,
)
from deltaflux.ops.causal_conv.problem import Update, as_rows
from deltaflux.ops.drafts.portable import (
    BAD_STATE_SLOTS,
    DRAFT_NAMES,
    assert_drafts,
    draft_arguments,
    first_slot,
    parent_of,
    path_to,
    step_slot,
)
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.guard import SLOT_NAMES, guard_packed
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.pools import slot_arguments


@triton.constexpr_function
def _is_wide(order: str, columns: int) -> bool:
    """Whether a program's part of a state is one run, which splits into columns without moving between threads."""
    return order == "columns" and padded(columns) == columns


@triton.jit
def _load_state(pool: tl.tuple, slot: tl.tensor, part: tl.tensor, SHAPE: tl.constexpr, ORDER: tl.constexpr) -> tl.tuple:
    """A window of L + 1 rows, of which the oldest only holds a place. SHAPE is D, L and a program's channels."""
    D: tl.constexpr = SHAPE[0]
    L: tl.constexpr = SHAPE[1]
    CHANNELS: tl.constexpr = SHAPE[2]
    state, end = find_state(pool[0], pool[1], slot, L, ORDER), tl.where(slot >= 0, D, 0)
    window = (tl.zeros([CHANNELS], tl.float32),)
    if _is_wide(ORDER, L):
        place = part * (CHANNELS * L) + tl.arange(0, CHANNELS * L)
        run = tl.load(state[0] + place, mask=place < end * L, other=0.0)
        window += split_columns(run.to(tl.float32).reshape(CHANNELS, L))
    else:
        channel = part * CHANNELS + tl.arange(0, CHANNELS)
        for j in tl.static_range(L):
            row = tl.load(state[0] + channel * state[1] + j * state[2], mask=channel < end, other=0.0)
            window += (row.to(tl.float32),)
    return window


@triton.jit
def _store_state(
    pool: tl.tuple, slot: tl.tensor, part: tl.tensor, window: tl.tuple, SHAPE: tl.constexpr, ORDER: tl.constexpr
) -> None:
    """The reverse of `_load_state`, perhaps to the same slot: so every thread finishes reading first."""
    L: tl.constexpr = SHAPE[1]
    CHANNELS: tl.constexpr = SHAPE[2]
    state, end = find_state(pool[0], pool[1], slot, L, ORDER), tl.where(slot >= 0, SHAPE[0], 0)
    tl.debug_barrier()
    if _is_wide(ORDER, L):
        parts = _last(window, L)
        for _ in tl.static_range(halvings(L)):
            pairs = ()
            for i in tl.static_range(len(parts) // 2):
                pairs += (tl.join(parts[i], parts[i + len(parts) // 2]),)
            parts = pairs
        place = part * (CHANNELS * L) + tl.arange(0, CHANNELS * L)
        tl.store(state[0] + place, parts[0].reshape(CHANNELS * L), mask=place < end * L)
    else:
        channel = part * CHANNELS + tl.arange(0, CHANNELS)
        for j in tl.static_range(L):
            tl.store(state[0] + channel * state[1] + j * state[2], window[j + 1], mask=channel < end)


@triton.jit
def _last(window: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    rows = ()
    for j in tl.static_range(len(window) - COUNT, len(window)):
        rows += (window[j],)
    return rows


_POOLS = [f"{name}{axis}" for name in ("state", "steps") for axis in ("", "_slot", "_channel", "_column")]
_VARYING = ("x", "x_batch", "x_stride", "bias", *_POOLS, *SLOT_NAMES, *DRAFT_NAMES, "cu_seqlens", "sequences", "tokens")


@triton.jit(do_not_specialize=_VARYING)
def triton_conv_update(
    x: tl.tensor,
    x_batch: tl.int64,
    x_stride: tl.int64,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    state: tl.tensor,
    state_slot: tl.int64,
    state_channel: tl.int64,
    state_column: tl.int64,
    steps: tl.tensor,
    steps_slot: tl.int64,
    steps_channel: tl.int64,
    steps_column: tl.int64,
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
    D: tl.constexpr,
    W: tl.constexpr,
    L: tl.constexpr,
    SILU: tl.constexpr,
    ALIGN: tl.constexpr,
    DRAFTING: tl.constexpr,
    STATE_ORDER: tl.constexpr,
    STEP_ORDER: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Without offsets or drafts, a sequence has one token."""
    PARTS: tl.constexpr = (D + CHANNELS - 1) // CHANNELS
    SHAPE: tl.constexpr = (D, L, CHANNELS)
    sequence, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    route = find_route((reads, read_stride, writes, write_stride, fresh, padding, pool_size), sequence)
    drafts = (parents, parent_stride, step_slots, step_stride, counts, width, step_padding, step_pool)
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
    count = length if DRAFTING or cu_seqlens is not None else 1
    channel = part * CHANNELS + tl.arange(0, CHANNELS)
    x = address(x + batch * x_batch, x_stride, start, 0, ALIGN)
    outputs = y + (batch.to(tl.int64) * tokens + start) * D + channel
    loaded = fetch(x, x_stride, 0, count, channel, D, 1, ALIGN)
    pool = (state, (state_slot, state_channel, state_column))
    first = _load_state(pool, first_slot(drafts, sequence, route), part, SHAPE, STATE_ORDER)
    taps, offset = load_filter(weight, bias, part, CHANNELS, D, W, True)

    window = first
    for token in range(count):
        row = unpack(loaded, ALIGN)[0]
        loaded = fetch(x, x_stride, token + 1, count, channel, D, 1, ALIGN)
        if parents is not None and parent_of(drafts, sequence, token) != token - 1:
            window, path = first, path_to(drafts, sequence, parent_of(drafts, sequence, token))
            for earlier in range(token):
                if path >> earlier & 1:
                    window = slide(window, unpack(fetch(x, x_stride, earlier, count, channel, D, 1, ALIGN), ALIGN)[0])
        window = slide(window, row)
        z = convolve(_last(window, W), taps, offset)
        z = tl.where(route.padding, 0.0, z * sigmoid(z) if SILU else z)
        tl.store(outputs + tl.cast(token, tl.int64) * D, z, mask=channel < D)
        if step_slots is not None:
            slot = tl.where(route.padding, -1, step_slot(drafts, sequence, token))
            _store_state((steps, (steps_slot, steps_channel, steps_column)), slot, part, window, SHAPE, STEP_ORDER)

    if not DRAFTING:
        _store_state(pool, route.target, part, window, SHAPE, STATE_ORDER)
    elif part == 0:
        assert_drafts(drafts, sequence, route, length)
    if reads is not None:
        tl.device_assert(route.valid, BAD_STATE_SLOTS)
    if cu_seqlens is not None:
        guard_packed(cu_seqlens, sequences, tokens, y, (D, D, 1), 1, D)


def _config(state: Tensor) -> tuple[int, int]:
    """A program's channels and warps, which give each thread 16 bytes of a run. Measured on an H100."""
    order, columns = state_order(state), state.shape[2]
    if columns > 8 or order != "channels":
        return (256, 4) if columns <= 8 and _is_wide(order, columns) else (256, 8)
    return 1024, 4


def _launch(update: Update, y: Tensor) -> Launch:
    (channels, width), offsets, state = update.weight.shape, update.cu_seqlens, update.state
    (x, align), (block, warps) = describe(update.x, offsets is not None), _config(state)
    steps = (None, 0, 0, 0) if update.step_slots is None else (update.step_pool, *update.step_pool.stride())
    return Launch(
        triton_conv_update,
        programs=update.sequences * -(-channels // block),
        arguments=(
            *(*x, *filter_arguments(update.weight, update.bias), y),
            *(None if offsets is None else offsets.contiguous(), update.sequences, as_rows(update, y).shape[1]),
            *(state, *state.stride(), *steps),
            *slot_arguments(update.slots, len(state)),
            *draft_arguments(update.drafts, update.bounds),
        ),
        constants=(
            *(channels, width, state.shape[2], update.activation is not None, align, update.drafting),
            *(state_order(state), state_order(update.step_pool), block),
        ),
        warps=warps,
        asserts=True,
    )


def plan(update: Update, gpu: Gpu) -> list[Launch]:
    """Longer sequences are cut into blocks by the kernel of `forward`."""
    assert update.out is not None
    short, tokens = _launch(update, update.out), as_rows(update, update.x).shape[1]
    if update.drafting or (update.x.dim() == 2 and update.cu_seqlens is None):
        return [short]
    long = forward.plan(update, update.out, None)
    return [short, *long] if tokens <= (1 if update.cu_seqlens is None else update.sequences) else [*long, short]
