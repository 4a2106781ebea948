"""The backward pass of the convolution, in one sweep that recomputes z, the sum before the activation.

With dz[t] = dy[t] activation'(z[t]):

    dx[t] = sum_j weight[j] dz[t + W - 1 - j];   dweight[j] = sum_t dz[t] x[t - W + 1 + j];   dbias = sum_t dz[t]

The initial state counts as the tokens before the first, and the final state's gradient adds to the last L.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import sigmoid
from deltaflux.device.sequences import locate_block
from deltaflux.ops.causal_conv.portable.rows import (
    address,
    convolve,
    describe,
    empty_window,
    fetch,
    filter_arguments,
    load_filter,
    load_window,
    slide,
    unpack,
)
from deltaflux.ops.causal_conv.problem import Problem
from deltaflux.runtime import sums
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.guard import guard_packed
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import count_blocks

_SHORTEST, _LONGEST = 12, 320  # Blocks of tokens. None is shorter than the widest W - 1.


@triton.jit
def _with_final(
    dx: tl.tensor, dfinal: tl.tensor, column: tl.tensor, channel: tl.tensor, D: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """Add the gradient of the final state's column that holds this input, if one does."""
    if dfinal is not None and (column >= 0) & (column < L):
        dx += tl.load(dfinal + channel * L + column, mask=channel < D, other=0.0).to(tl.float32)
    return dx


_VARYING = ("x", "x_batch", "x_stride", "dy", "dy_batch", "dy_stride", "dk", "dv", "bias", "state", "dfinal")


@triton.jit(do_not_specialize=(*_VARYING, "cu_seqlens", "sequences", "tokens", "size"))
def triton_conv_backward(
    x: tl.tensor,
    x_batch: tl.int64,
    x_stride: tl.int64,
    dy: tl.tensor,
    dy_batch: tl.int64,
    dy_stride: tl.int64,
    dk: tl.tensor,
    dv: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    dfinal: tl.tensor,
    dx: tl.tensor,
    dstate: tl.tensor,
    parts: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    size: tl.int32,
    D: tl.constexpr,
    W: tl.constexpr,
    L: tl.constexpr,
    KEYS: tl.constexpr,
    SILU: tl.constexpr,
    X_ALIGN: tl.constexpr,
    DY_ALIGN: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes a block of `size` tokens, and reads on for W - 1 more, which is how far dx lags behind dz.

    It writes its share of dweight and then dbias to `parts`, which is [blocks, W or W + 1, D].
    With `dk` and `dv`, dy is the first of three dense tensors that have KEYS, KEYS and the remaining channels.
    """
    PARTS: tl.constexpr = (D + CHANNELS - 1) // CHANNELS
    block, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    sequence, batch, start, length, first = locate_block(cu_seqlens, block, sequences, tokens, size)
    channel = part * CHANNELS + tl.arange(0, CHANNELS)
    end = first + tl.minimum(length - first, size)
    readable = tl.minimum(length, end + W - 1)
    if dk is not None:
        piece = tl.minimum(part * CHANNELS // KEYS, 2)
        dy = tl.where(piece == 0, dy, tl.where(piece == 1, dk, dv)) - piece * KEYS
        dy_stride = tl.where(piece < 2, KEYS, D - 2 * KEYS).to(tl.int64)
        dy_batch = tokens * dy_stride
    x = address(x + batch * x_batch, x_stride, start, 0, X_ALIGN)
    dy = address(dy + batch * dy_batch, dy_stride, start, 0, DY_ALIGN)
    outputs = dx + (batch.to(tl.int64) * tokens + start) * D + channel
    next_x = fetch(x, x_stride, first, readable, channel, D, ROWS, X_ALIGN)
    next_dy = fetch(dy, dy_stride, first, readable, channel, D, ROWS, DY_ALIGN)
    taps, offset = load_filter(weight, bias, part, CHANNELS, D, W, False)

    zero, place = tl.zeros([CHANNELS], tl.float32), sequence.to(tl.int64) * (D * L)
    if dfinal is not None:
        dfinal += place
    if state is not None:
        state, dstate = state + place, dstate + place + channel * L
        if first == 0:
            for column in range(L - W + 1):  # No output reads these.
                tl.store(dstate + column, _with_final(zero, dfinal, column - length, channel, D, L), mask=channel < D)
    window = load_window(x, x_stride, state, (L, 1), first, end, channel, D, W, L, X_ALIGN)
    dzs, dtaps, flipped, doffset = empty_window(channel, W), empty_window(channel, W), (), zero
    for j in tl.static_range(W):
        flipped += (taps[W - 1 - j],)

    for token in range(first, end + W - 1, ROWS):
        xs, dys = unpack(next_x, X_ALIGN), unpack(next_dy, DY_ALIGN)
        next_x = fetch(x, x_stride, token + ROWS, readable, channel, D, ROWS, X_ALIGN)
        next_dy = fetch(dy, dy_stride, token + ROWS, readable, channel, D, ROWS, DY_ALIGN)
        for i in tl.static_range(ROWS):
            window, dz = slide(window, xs[i]), dys[i].to(tl.float32)
            if SILU:
                z = convolve(window, taps, offset)
                gate = sigmoid(z)
                dz *= gate * (1.0 + z * (1.0 - gate))
            dzs, own, totals = slide(dzs, dz), tl.where(token + i < end, dz, 0.0), ()
            for j in tl.static_range(W):
                totals += (dtaps[j] + own * window[j],)
            dtaps, doffset, lagging = totals, doffset + own, token + i - (W - 1)
            row = _with_final(convolve(dzs, flipped, zero), dfinal, lagging - length + L, channel, D, L)
            inside = channel < tl.where((lagging >= first) & (lagging < end), D, 0)
            tl.store(outputs + tl.cast(token, tl.int64) * D + (i - W + 1) * D, row, mask=inside)
            if state is not None and i < W - 1 and (first == 0) & (lagging < 0):
                tl.store(dstate + L + lagging, row, mask=channel < D)

    if bias is not None:
        dtaps += (doffset,)
    for j in tl.static_range(len(dtaps)):
        tl.store(parts + (block.to(tl.int64) * len(dtaps) + j) * D + channel, dtaps[j], mask=channel < D)
    if cu_seqlens is not None:
        guard_packed(cu_seqlens, sequences, tokens, dx, (D, D, 1), 1, D)


class Config(NamedTuple):
    channels: int  # Of a program.
    rows: int  # Loaded at once.
    warps: int
    resident: int  # The programs that a processor holds.


CONFIGS = {
    "rows": Config(512, 4, 4, 4),
    "heavy": Config(512, 4, 4, 3),
    "x transposed": Config(256, 16, 4, 2),  # With dense 16-bit rows of dy. Any other case would spill.
    "transposed": Config(128, 16, 4, 2),
}
"""Measured on an H100."""


def _block_size(problem: Problem, config: Config, gpu: Gpu) -> int:
    """Long blocks write few shares of dweight. They are cut so that the programs make whole waves."""
    (batch, tokens, channels), lag = problem.x.shape, problem.weight.shape[1] - 1
    wave = gpu.processors * config.resident / -(-channels // config.channels)
    blocks = int(math.ceil(batch * tokens / (wave * _LONGEST)) * wave)
    if problem.cu_seqlens is not None:
        blocks = max(blocks - problem.sequences // 2, blocks // 2)  # A sequence's last block is half empty.
    size = max(-(-tokens // max(blocks // batch, 1)), _SHORTEST)
    return size + -(size + lag) % config.rows


def reads_parts(keys: int) -> bool:
    """Whether dy can come in three parts: no program may have channels in two of them."""
    return all(keys % config.channels == 0 for config in CONFIGS.values())


def plan(
    problem: Problem,
    dy: Tensor,
    dfinal: Tensor | None,
    gradients: Sequence[Any],
    gpu: Gpu,
    others: Sequence[Tensor] = (),
) -> list[Launch]:
    """`gradients` are those of x, the weight, the bias and the initial state. `others` are dk and dv."""
    (batch, tokens, channels), width, offsets = problem.x.shape, problem.weight.shape[1], problem.cu_seqlens
    (x, x_align), (upstream, dy_align) = describe(problem.x), describe(dy)
    dy_align = math.gcd(dy_align, *(describe(x)[1] for x in others))
    if x_align and dy_align:
        # Any of these takes more than 128 registers, and then a processor holds one program fewer.
        heavy = dy.element_size() > 2 or any(x is not None for x in (problem.bias, problem.state, dfinal))
        config = CONFIGS["heavy" if heavy else "rows"]
    else:
        config = CONFIGS["x transposed" if dy_align >= 4 and dy.element_size() == 2 else "transposed"]
    size = _block_size(problem, config, gpu)
    blocks = count_blocks(offsets, batch, tokens, size)
    dx, dweight, dbias, dstate = gradients
    parts = dy.new_empty(blocks, width + (dbias is not None), channels, dtype=torch.float32)
    state, dfinal, offsets = (x if x is None else x.contiguous() for x in (problem.state, dfinal, offsets))
    launch = Launch(
        triton_conv_backward,
        programs=blocks * -(-channels // config.channels),
        arguments=(
            *x,
            *upstream,
            *(others or (None, None)),
            *filter_arguments(problem.weight, problem.bias),
            *(state, dfinal, dx, dstate, parts, offsets, problem.sequences, tokens, size),
        ),
        constants=(
            *(channels, width, problem.history, dy.shape[2], problem.activation is not None),
            *(x_align, dy_align, *config[:2]),
        ),
        warps=config.warps,
        scratch=(parts,),
    )
    return [launch, sums.plan(parts, dweight, dbias)]
