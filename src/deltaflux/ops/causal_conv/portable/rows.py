"""What both directions of the convolution share.

A thread owns a few channels and walks along the tokens, so each input is loaded once and its neighbours in time are
registers. A row is one token of a program's channels, and a window is a tuple of consecutive rows.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.runtime.launch import dense_and_aligned


def describe(x: Tensor, packed: bool = False) -> tuple[tuple[Tensor, int, int], int]:
    """How kernels read [B, T, D]: the tensor with its batch stride and one more, and the alignment of its rows.

    Where the channels are dense, that stride is the tokens'. Where the tokens are, it is the channels' and the
    alignment is 0. Any other layout is copied. Two dimensions are [B, D], or if `packed` [T, D].
    """
    rows = x if x.dim() == 3 else x[None] if packed else x[:, None]
    batch, token, channel = rows.stride()
    token = token if rows.shape[1] > 1 else 0
    if channel == 1:
        return (x, batch, token), math.gcd(16, x.data_ptr(), math.gcd(batch, token, x.shape[-1]) * x.element_size())
    if rows.shape[1] == 1 or token == 1:
        return (x, batch, channel), 0
    return describe(x.new_empty(x.shape).copy_(x), packed)


def state_order(state: Tensor | None) -> str:
    """The dense axis of a state that is aligned for wide loads and stores, or else "any"."""
    if state is None:
        return "columns"
    slot, channel, column = state.stride()
    if state.data_ptr() % 16 or slot % 8:
        return "any"
    if (channel, column) == (state.shape[2], 1):
        return "columns"
    return "channels" if channel == 1 and column % 8 == 0 else "any"


def filter_arguments(weight: Tensor, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    return dense_and_aligned(weight), None if bias is None else bias.contiguous()


@triton.constexpr_function
def padded(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@triton.constexpr_function
def halvings(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def address(x: tl.tensor, stride: tl.tensor, token: tl.tensor, channel: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return x + token * stride + channel if ALIGN else x + channel * stride + token


@triton.jit
def find_state(pool: tl.tensor, strides: tl.tuple, slot: tl.tensor, L: tl.constexpr, ORDER: tl.constexpr) -> tl.tuple:
    """Where a slot starts, and its strides along channels and columns, with all that its `state_order` tells."""
    state = pool + slot * strides[0]
    if ORDER == "columns":
        return tl.multiple_of(state, 16), L, 1
    elif ORDER == "channels":
        return tl.multiple_of(state, 16), 1, strides[2] // 8 * 8  # The same number, but known to be aligned.
    else:
        return state, strides[1], strides[2]


@triton.jit
def fetch(
    x: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    channel: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """Start to load ROWS rows for `unpack`. Those outside tokens 0 to `end` are zero."""
    loaded = ()
    if ALIGN:
        for i in tl.static_range(ROWS):
            pointers = tl.multiple_of(x + (first + i) * stride + channel, ALIGN)
            loaded += (
                tl.load(pointers, mask=channel < tl.where((first + i >= 0) & (first + i < end), D, 0), other=0.0),
            )
    else:
        token = first + tl.arange(0, ROWS)[None, :]
        inside = (channel[:, None] < D) & (token >= 0) & (token < end)
        loaded += (tl.load(address(x, stride, token, channel[:, None], ALIGN), mask=inside, other=0.0),)
    return loaded


@triton.jit
def split_columns(tile: tl.tensor) -> tl.tuple:
    parts = (tile,)
    for _ in tl.static_range(halvings(tile.shape[1])):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(parts[i].reshape(tile.shape[0], parts[i].shape[1] // 2, 2))
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    columns = ()
    for i in tl.static_range(len(parts)):
        columns += (parts[i].reshape(tile.shape[0]),)
    return columns


@triton.jit
def unpack(loaded: tl.tuple, ALIGN: tl.constexpr) -> tl.tuple:
    return loaded if ALIGN else split_columns(loaded[0])


@triton.jit
def load_filter(
    weight: tl.tensor,
    bias: tl.tensor,
    part: tl.tensor,
    CHANNELS: tl.constexpr,
    D: tl.constexpr,
    W: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """The W taps and the bias of one part of the channels. WIDE loads pay in short programs."""
    channel, taps = part * CHANNELS + tl.arange(0, CHANNELS), ()
    if WIDE and padded(W) == W:
        place = part * (CHANNELS * W) + tl.arange(0, CHANNELS * W)
        taps = split_columns(tl.load(weight + place, mask=place < D * W, other=0.0).to(tl.float32).reshape(CHANNELS, W))
    else:
        for j in tl.static_range(W):
            taps += (tl.load(weight + channel * W + j, mask=channel < D, other=0.0).to(tl.float32),)
    if bias is None:
        return taps, tl.zeros(channel.shape, tl.float32)
    else:
        return taps, tl.load(bias + channel, mask=channel < D, other=0.0).to(tl.float32)


@triton.jit
def empty_window(channel: tl.tensor, W: tl.constexpr) -> tl.tuple:
    window = ()
    for _ in tl.static_range(W):
        window += (tl.zeros(channel.shape, tl.float32),)
    return window


@triton.jit
def load_window(
    x: tl.tensor,
    stride: tl.tensor,
    state: tl.tensor,
    state_strides: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    channel: tl.tensor,
    D: tl.constexpr,
    W: tl.constexpr,
    L: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """The W rows before token `first`, which is 0 or at least W - 1. The oldest only holds a place."""
    window = empty_window(channel, W)
    if first > 0:
        for j in tl.static_range(1, W):
            row = unpack(fetch(x, stride, first - W + j, end, channel, D, 1, ALIGN), ALIGN)[0]
            window = slide(window, row)
    elif state is not None:
        for j in tl.static_range(1, W):
            pointers = state + channel * state_strides[0] + (L - W + j) * state_strides[1]
            window = slide(window, tl.load(pointers, mask=channel < tl.where(end > 0, D, 0), other=0.0))
    return window


@triton.jit
def slide(window: tl.tuple, row: tl.tensor) -> tl.tuple:
    moved = ()
    for j in tl.static_range(1, len(window)):
        moved += (window[j],)
    moved += (row.to(tl.float32),)
    return moved


@triton.jit
def convolve(window: tl.tuple, taps: tl.tuple, total: tl.tensor) -> tl.tensor:
    for j in tl.static_range(len(taps)):
        total += window[j] * taps[j]
    return total
