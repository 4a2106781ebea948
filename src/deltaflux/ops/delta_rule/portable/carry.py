"""Carry states through affine maps in turn, with float32's accuracy. `summaries.carry` explains the arguments."""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.rows import Head, store_tile
from deltaflux.device.states import mapped_rows
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch

_ROWS = tl.constexpr(16)
_STRIDES = tuple(f"{name}_{axis}" for name in ("steps", "maps", "states") for axis in ("batch", "turn", "head"))


@triton.jit(do_not_specialize=(*_STRIDES, "turns", "heads", "rows"))
def triton_carry(
    steps: tl.tensor,
    steps_batch: tl.int64,
    steps_turn: tl.int64,
    steps_head: tl.int64,
    maps: tl.tensor,
    maps_batch: tl.int64,
    maps_turn: tl.int64,
    maps_head: tl.int64,
    states: tl.tensor,
    states_batch: tl.int64,
    states_turn: tl.int64,
    states_head: tl.int64,
    turns: tl.int32,
    heads: tl.int32,
    rows: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A program takes some rows of one head's state. Strides count rows, so every pointer is as aligned as they are."""
    parts = tl.cdiv(rows, _ROWS)
    batch, head = tl.program_id(0) // parts // heads, tl.program_id(0) // parts % heads
    row, key = tl.program_id(0) % parts * _ROWS + tl.arange(0, _ROWS), tl.arange(0, WIDTH)
    steps += (batch * steps_batch + head * steps_head) * K
    maps += (batch * maps_batch + head * maps_head) * K
    states += (batch * states_batch + head * states_head) * K
    for n in tl.range(0, turns, num_stages=1):
        turn = turns - 1 - n if REVERSE else n
        before = Head(states + (turn + REVERSE) * states_turn * K, K, rows)
        matrix, added = Head(maps + turn * maps_turn * K, K, K), Head(steps + turn * steps_turn * K, K, V)
        state = mapped_rows(before, matrix, added, row, key, K, DEPTH, PRECISION, REVERSE)
        tl.debug_barrier()  # The state passes through memory, where it may replace the one before.
        store_tile(Head(states + (turn + 1 - REVERSE) * states_turn * K, K, rows), row, key, state, K)
        tl.debug_barrier()


def plan(steps: Tensor, maps: Tensor, states: Tensor, reverse: bool, gpu: Gpu) -> Launch:
    (batch, turns, heads, values, keys), rows = steps.shape, states.shape[3]
    width = max(1 << (keys - 1).bit_length(), 16)
    tensors = [value for x in (steps, maps, states) for value in (x, *[stride // keys for stride in x.stride()[:3]])]
    depth = min(width, (2**12 if gpu.amd else 2**13) // width)
    return Launch(
        triton_carry,
        programs=batch * heads * -(-rows // _ROWS.value),
        arguments=(*tensors, turns, heads, rows),
        constants=(keys, values, width, depth, "ieee" if gpu.amd else "split", reverse),
        warps=8,
    )
