"""One kernel for the convolution and for its update by many tokens."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import sigmoid
from deltaflux.device.pools import find_route
from deltaflux.device.sequences import locate_block
from deltaflux.ops.causal_conv.portable.rows import (
    address,
    convolve,
    describe,
    fetch,
    filter_arguments,
    find_state,
    load_filter,
    load_window,
    padded,
    slide,
    state_order,
    unpack,
)
from deltaflux.ops.causal_conv.problem import Problem, Update, as_rows
from deltaflux.runtime.guard import SLOT_NAMES, guard_packed
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.pools import slot_arguments
from deltaflux.runtime.sequences import BAD_SLOTS, count_blocks

_BAD_SLOTS = tl.constexpr(BAD_SLOTS)


@triton.jit
def _write_state(
    x: tl.tensor,
    stride: tl.tensor,
    state: tl.tensor,
    state_strides: tl.tuple,
    final: tl.tensor,
    final_strides: tl.tuple,
    stored: tl.tensor,
    length: tl.tensor,
    channel: tl.tensor,
    D: tl.constexpr,
    L: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Write the last L inputs, after zeros unless `stored`. `final` may be `state`, so all reads come before writes."""
    column, channel = tl.arange(0, padded(L))[None, :], channel[:, None]
    token, inside = length - L + column, (channel < D) & (column < L)
    tile = tl.load(address(x, stride, token, channel, ALIGN), mask=inside & (token >= 0), other=0.0).to(tl.float32)
    if state is not None:
        kept = state + channel * state_strides[0] + (token + L) * state_strides[1]
        old = tl.load(kept, mask=inside & (token < tl.where(stored, 0, -L)), other=0.0)
        tile = tl.where(token < 0, old.to(tl.float32), tile)
    tl.debug_barrier()
    tl.store(final + channel * final_strides[0] + column * final_strides[1], tile, mask=inside)


_STATE = ("state", "state_slot", "state_channel", "state_column", *SLOT_NAMES)


@triton.jit(do_not_specialize=("x", "x_batch", "x_stride", "bias", *_STATE, "cu_seqlens", "sequences", "tokens"))
def triton_conv(
    x: tl.tensor,
    x_batch: tl.int64,
    x_stride: tl.int64,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    final: tl.tensor,
    state: tl.tensor,
    state_slot: tl.int64,
    state_channel: tl.int64,
    state_column: tl.int64,
    reads: tl.tensor,
    read_stride: tl.int64,
    writes: tl.tensor,
    write_stride: tl.int64,
    fresh: tl.tensor,
    padding: tl.int64,
    pool_size: tl.int64,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    D: tl.constexpr,
    W: tl.constexpr,
    L: tl.constexpr,
    SILU: tl.constexpr,
    ALIGN: tl.constexpr,
    IN_PLACE: tl.constexpr,
    STATE_ORDER: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """A program takes a block of SIZE tokens. Only a sequence's first block touches its state."""
    PARTS: tl.constexpr = (D + CHANNELS - 1) // CHANNELS
    block, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    sequence, batch, start, length, first = locate_block(cu_seqlens, block, sequences, tokens, SIZE)
    channel = part * CHANNELS + tl.arange(0, CHANNELS)
    end = first + tl.minimum(length - first, SIZE)
    x = address(x + batch * x_batch, x_stride, start, 0, ALIGN)
    outputs = y + (batch.to(tl.int64) * tokens + start) * D + channel
    loaded = fetch(x, x_stride, first, end, channel, D, ROWS, ALIGN)
    taps, offset = load_filter(weight, bias, part, CHANNELS, D, W, True)

    route = find_route((reads, read_stride, writes, write_stride, fresh, padding, pool_size), sequence)
    pool_strides, stored = (state_slot, state_channel, state_column), route.source >= 0
    source = (None, 0, 0) if state is None else find_state(state, pool_strides, route.source, L, STATE_ORDER)
    strides, last = (source[1], source[2]), tl.where(stored | (first > 0), end, 0)
    window = load_window(x, x_stride, source[0], strides, first, last, channel, D, W, L, ALIGN)
    if L > 0 and (first == 0) & (route.target >= 0):
        if IN_PLACE:
            target = find_state(state, pool_strides, route.target, L, STATE_ORDER)[0]
            _write_state(x, x_stride, source[0], strides, target, strides, stored, length, channel, D, L, ALIGN)
        elif final is not None:
            own = final + route.target * (D * L)
            _write_state(x, x_stride, source[0], strides, own, (L, 1), stored, length, channel, D, L, ALIGN)

    for token in range(first, end, ROWS):
        rows = unpack(loaded, ALIGN)
        if SIZE > ROWS:
            loaded = fetch(x, x_stride, token + ROWS, end, channel, D, ROWS, ALIGN)
        for i in tl.static_range(ROWS):
            window = slide(window, rows[i])
            z = convolve(window, taps, offset)
            z = tl.where(route.padding, 0.0, z * sigmoid(z) if SILU else z)
            tl.store(outputs + tl.cast(token, tl.int64) * D + i * D, z, mask=channel < tl.where(token + i < end, D, 0))

    if reads is not None:
        tl.device_assert(route.valid, _BAD_SLOTS)
    if cu_seqlens is not None:
        guard_packed(cu_seqlens, sequences, tokens, y, (D, D, 1), 1, D)


class Config(NamedTuple):
    channels: int  # Of a program.
    rows: int  # Loaded at once.
    size: int  # The tokens of a block. It is at least the widest W - 1.
    warps: int


CONFIGS = {"rows": Config(512, 4, 16, 4), "transposed": Config(32, 32, 32, 1)}
"""Measured on an H100."""


def plan(problem: Problem | Update, y: Tensor, final: Tensor | None) -> list[Launch]:
    (channels, width), state, in_place = problem.weight.shape, problem.state, isinstance(problem, Update)
    offsets, slots = problem.cu_seqlens, problem.slots if isinstance(problem, Update) else None
    x, align = describe(problem.x, offsets is not None)
    config, (batch, tokens, _) = CONFIGS["rows" if align else "transposed"], as_rows(problem, y).shape
    launch = Launch(
        triton_conv,
        programs=count_blocks(offsets, batch, tokens, config.size) * -(-channels // config.channels),
        arguments=(
            *x,
            *filter_arguments(problem.weight, problem.bias),
            y,
            final,
            *((None, 0, 0, 0) if state is None else (state, *state.stride())),
            *slot_arguments(slots, 0 if state is None else len(state)),
            None if offsets is None else offsets.contiguous(),
            problem.sequences,
            tokens,
        ),
        constants=(
            channels,
            width,
            width if state is None else state.shape[2],
            problem.activation is not None,
            align,
            in_place,
            state_order(state),
            *config[:3],
        ),
        warps=config.warps,
        asserts=True,
    )
    return [launch]
