"""Turn the summaries of a sequence's pieces into the state at each cut: S <- S M + N, with float32's accuracy.

Each cut has, for each head, three sets of float32 rows of K columns, all about the piece that leads to it:

- STATE is its N, which becomes the state at the cut.
- OPENING is the state that it starts from, if it opens its sequence. Its N is then from that state, and not from zero.
- MAP is its M, if it does not.
"""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.rows import Head, store_tile
from deltaflux.device.segments import cuts_of, sequence_of
from deltaflux.device.states import mapped_rows
from deltaflux.ops.delta_rule.portable.config import Schedule
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch

STATE, OPENING, MAP = map(tl.constexpr, range(3))


@triton.jit
def cut_rows(carried: tl.tensor, place: tl.tuple, which: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> Head:
    """`place` is the cut, counted from 0, the number of heads and the head."""
    cut, heads, head = place
    first = ((cut.to(tl.int64) * heads + head) * (2 * V + K) + which * V) * K
    return Head(carried + first, K, tl.where(which == MAP, K, V))


@triton.jit(do_not_specialize=("cu_seqlens", "sequences", "cuts", "spacing", "longest", "tokens", "heads"))
def triton_compose(
    carried: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    cuts: tl.int32,
    spacing: tl.int32,
    longest: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A program carries some value columns of one head along the cuts of the sequence whose first cut it has."""
    PARTS: tl.constexpr = (V + ROWS - 1) // ROWS
    cut, head = tl.program_id(0) // PARTS // heads, tl.program_id(0) // PARTS % heads
    value, key = tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    own = cuts_of(cu_seqlens, sequence_of(cu_seqlens, cut + 1, spacing, sequences, tokens), tokens, spacing, longest)
    for step in tl.range(1, tl.where(own.first == cut + 1, own.count, 0), num_stages=1):
        here = cut + (own.count - 1 - step if REVERSE else step)
        before = cut_rows(carried, (here + (1 if REVERSE else -1), heads, head), STATE, K, V)
        matrix = cut_rows(carried, (here, heads, head), MAP, K, V)
        after = cut_rows(carried, (here, heads, head), STATE, K, V)
        store_tile(after, value, key, mapped_rows(before, matrix, after, value, key, K, DEPTH, PRECISION, False), K)
        tl.debug_barrier()


def plan(problem: Problem, carried: Tensor, schedule: Schedule, reverse: bool, gpu: Gpu) -> Launch:
    (_, tokens, heads, values), keys = problem.v.shape, problem.k.shape[3]
    offsets = None if problem.cu_seqlens is None else problem.cu_seqlens.contiguous()
    width = max(1 << (keys - 1).bit_length(), 16)
    rows, depth, warps = (16, min(width, 32), 4) if keys <= 128 else (32, 16, 8)
    return Launch(
        triton_compose,
        programs=(schedule.cuts - 1) * heads * -(-values // rows),
        arguments=(carried, offsets, problem.sequences, *schedule, tokens, heads),
        constants=(keys, values, rows, width, depth, "ieee" if gpu.amd else "split", reverse),
        warps=warps,
        stages=3,
    )
