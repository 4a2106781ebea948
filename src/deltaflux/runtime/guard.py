"""Guard a kernel on packed sequences: assert that the offsets are valid, and zero the output rows of no sequence.

The assertion is a function call, and ptxas serialises every wgmma of a kernel that has one. So the chunked kernels
launch the guard before themselves, while others call `guard_packed`.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from deltaflux.device.pools import CHECKPOINT_UNIT, find_route, load_checkpoint
from deltaflux.device.sequences import offsets_are_valid, sequence_bounds
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import BAD_OFFSETS, BAD_ROWS, BAD_SLOTS, BAD_STOPS

_MESSAGE = tl.constexpr(BAD_OFFSETS)
_BAD_SLOTS, _BAD_STOPS, _BAD_ROWS = tl.constexpr(BAD_SLOTS), tl.constexpr(BAD_STOPS), tl.constexpr(BAD_ROWS)
_BLOCK = tl.constexpr(128)
_MOST_PROGRAMS = 64
SLOT_NAMES = ("reads", "read_stride", "writes", "write_stride", "fresh", "padding", "pool_size")
POOL_VARYING = (*SLOT_NAMES, "stop_tokens", "stop_slots", "stop_count", "stop_rows")
"""The names of `slot_arguments` and `stop_arguments`, none of which may be compiled in."""


@triton.jit
def guard_packed(
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    o: tl.tensor,
    o_strides: tl.tuple,
    heads: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Every program calls it, and takes a share. `o_strides` are along tokens, heads and columns."""
    program, programs, index = tl.program_id(0), tl.num_programs(0), tl.arange(0, _BLOCK)
    for block in range(program, sequences // _BLOCK + 1, programs):
        n = tl.minimum(index + block * _BLOCK, sequences)
        valid = offsets_are_valid(tl.load(cu_seqlens + n), tl.load(cu_seqlens + tl.minimum(n + 1, sequences)), tokens)
        tl.device_assert(valid, _MESSAGE)
    zero_spare_rows(cu_seqlens, sequences, tokens, o, o_strides, heads, V)


@triton.jit
def zero_spare_rows(
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    o: tl.tensor,
    o_strides: tl.tuple,
    heads: tl.tensor,
    V: tl.constexpr,
) -> None:
    """`guard_packed` without the assertion."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    start, end = tl.load(cu_seqlens).to(tl.int64), tl.load(cu_seqlens + sequences).to(tl.int64)
    if offsets_are_valid(start, end, tokens):
        for spare in range(program, start + tokens - end, programs):
            row = o + tl.where(spare < start, spare, spare - start + end) * o_strides[0]
            _zero_row(row, o_strides, heads, V)


@triton.jit
def _zero_row(row: tl.tensor, o_strides: tl.tuple, heads: tl.tensor, V: tl.constexpr) -> None:
    for first in range(0, heads * V, 4 * _BLOCK):
        place = first + tl.arange(0, 4 * _BLOCK)
        tl.store(row + place // V * o_strides[1] + place % V * o_strides[2], 0.0, mask=place < heads * V)


@triton.jit
def _guard_slots(
    slots: tl.tuple,
    cu_seqlens: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    o: tl.tensor,
    heads: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Every program looks at every sequence, and zeroes a share of the rows of those that are padding."""
    for first in range(0, sequences, _BLOCK):
        n = tl.minimum(first + tl.arange(0, _BLOCK), sequences - 1)
        routes = find_route(slots, n)
        tl.device_assert(routes.valid, _BAD_SLOTS)
        empty = ~routes.padding | (sequence_bounds(cu_seqlens, n, tokens)[2] == 0)
        for sequence in range(tl.min(tl.where(empty, sequences, n)), tl.max(tl.where(empty, 0, n + 1))):
            batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
            share = (tl.program_id(0) + sequence) % tl.num_programs(0)
            for token in range(share, tl.where(find_route(slots, sequence).padding, length, 0), tl.num_programs(0)):
                _zero_row(o + (tl.cast(batch, tl.int64) * tokens + start + token) * heads * V, (0, V, 1), heads, V)


@triton.jit
def _guard_stops(
    stops: tl.tuple, slots: tl.tuple, cu_seqlens: tl.tensor, sequences: tl.tensor, tokens: tl.tensor
) -> None:
    count = stops[2]
    for first in range(tl.program_id(0) * _BLOCK, sequences * count, tl.num_programs(0) * _BLOCK):
        place = tl.minimum(first + tl.arange(0, _BLOCK), sequences * count - 1)
        token, row = load_checkpoint(stops, place)
        earlier, _ = load_checkpoint(stops, tl.maximum(place - 1, 0))
        length = sequence_bounds(cu_seqlens, place // count, tokens)[2]
        inside = (token > 0) & (token <= length) & (token % CHECKPOINT_UNIT == 0)
        unused = (token == 0) | find_route(slots, place // count).padding
        tl.device_assert(unused | (inside & ((place % count == 0) | ((earlier > 0) & (earlier < token)))), _BAD_STOPS)
        tl.device_assert(unused | (row < stops[3]), _BAD_ROWS)


@triton.jit(do_not_specialize=["cu_seqlens", "sequences", "tokens", "heads"])
def guard_offsets(
    cu_seqlens: tl.tensor,
    o: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_launch_dependents()
    guard_packed(cu_seqlens, sequences, tokens, o, (heads * V, V, 1), heads, V)


@triton.jit(do_not_specialize=("cu_seqlens", "sequences", "tokens", "heads", *POOL_VARYING))
def triton_pool_guard(
    cu_seqlens: tl.tensor,
    o: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    reads: tl.tensor,
    read_stride: tl.int64,
    writes: tl.tensor,
    write_stride: tl.int64,
    fresh: tl.tensor,
    padding: tl.int64,
    pool_size: tl.int64,
    stop_tokens: tl.tensor,
    stop_slots: tl.tensor,
    stop_count: tl.int32,
    stop_rows: tl.int64,
    V: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_launch_dependents()
    slots = (reads, read_stride, writes, write_stride, fresh, padding, pool_size)
    if cu_seqlens is not None:
        guard_packed(cu_seqlens, sequences, tokens, o, (heads * V, V, 1), heads, V)
    if reads is not None:
        _guard_slots(slots, cu_seqlens, sequences, tokens, o, heads, V)
    if stop_tokens is not None:
        _guard_stops((stop_tokens, stop_slots, stop_count, stop_rows), slots, cu_seqlens, sequences, tokens)


def _launch(kernel: Any, cu_seqlens: Tensor | None, o: Tensor, indices: tuple[Any, ...], overlap: bool) -> Launch:
    batch, tokens, heads, columns = o.shape
    offsets, sequences = (None, batch) if cu_seqlens is None else (cu_seqlens.contiguous(), len(cu_seqlens) - 1)
    return Launch(
        kernel,
        programs=min(1 + batch * tokens // 128, _MOST_PROGRAMS),
        arguments=(offsets, o, sequences, tokens, heads, *indices),
        constants=(columns, overlap),
        warps=4,
        asserts=True,
    )


def plan_pool(cu_seqlens: Tensor | None, o: Tensor, indices: tuple[Any, ...], overlap: bool) -> Launch:
    """`plan` for a call on a pool, whose `indices` are `slot_arguments` and `stop_arguments`."""
    return _launch(triton_pool_guard, cu_seqlens, o, indices, overlap)


def plan(cu_seqlens: Tensor | None, o: Tensor, overlap: bool) -> list[Launch]:
    """What goes before a kernel with a dense output. With `overlap`, a dependent launch after it starts at once."""
    return [] if cu_seqlens is None else [_launch(guard_offsets, cu_seqlens, o, (), overlap)]
