"""Turn the summaries of a sequence's pieces into the state at each cut: S <- S M + N, to 16 significant bits."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from deltaflux.device.segments import cuts_of, sequence_of
from deltaflux.device.states import bfloat16_parts, state_pointers
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch

_MOST_CUTS = tl.constexpr(256)  # A GPU has fewer SMs.


@triton.jit(do_not_specialize=("cu_seqlens", "sequences", "spacing", "longest", "tokens", "heads"))
def hopper_compose(
    carried: tl.tensor,
    maps: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    spacing: tl.int32,
    longest: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A program carries ROWS value columns of one head along all cuts of each sequence that it comes to.

    The reverse scan multiplies by the transposes of the forward one's maps.
    """
    PARTS: tl.constexpr = (V + ROWS - 1) // ROWS
    gdc_launch_dependents()
    head = tl.program_id(0) // PARTS
    value, key = tl.program_id(0) % PARTS * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    cuts = 1 + tl.arange(0, _MOST_CUTS)
    exists = cuts <= tokens * (sequences if cu_seqlens is None else 1) // spacing
    holders = sequence_of(cu_seqlens, tl.where(exists, cuts, 1), spacing, sequences, tokens)
    found = cuts_of(cu_seqlens, holders, tokens, spacing, longest)
    counts = tl.where(exists & (found.first == cuts) & (found.count > 1), found.count, 0)
    gdc_wait()
    while tl.max(counts) > 0:
        count, index = tl.max(counts, 0, return_indices=True)
        counts = tl.where(cuts == index + 1, 0, counts)
        entry = (index + (count - 1 if REVERSE else 0)) * heads + head
        source, inside = state_pointers(carried, entry, value, key, K, V, True)
        state, stride = tl.load(source, mask=inside, other=0.0), (-heads if REVERSE else heads).to(tl.int64)
        ahead = tl.load(source + stride * (K * V), mask=inside, other=0.0)
        for step in range(1, count):
            target, added = source + step * stride * (K * V), ahead
            ahead = tl.load(tl.where(step + 1 < count, target + stride * (K * V), source), mask=inside, other=0.0)
            number = 2 * (entry + step * stride + (heads if REVERSE else 0))
            matrix, present = state_pointers(maps, number, key, key, K, K, not REVERSE)
            high, low = tl.load(matrix, mask=present, other=0.0), tl.load(matrix + K * K, mask=present, other=0.0)
            leading, rest = bfloat16_parts(state)
            state = tl.dot(leading, high) + (tl.dot(rest, high) + tl.dot(leading, low)) + added
            tl.store(target, state, mask=inside)


def plan(
    problem: Problem, carried: Tensor, maps: Tensor, spacing: int, longest: int, reverse: bool, gpu: Gpu
) -> Launch:
    (_, tokens, heads, values), keys = problem.v.shape, problem.k.shape[3]
    offsets = None if problem.cu_seqlens is None else problem.cu_seqlens.contiguous()
    rows = 16 if heads * values <= 16 * gpu.processors else 32
    return Launch(
        hopper_compose,
        programs=heads * -(-values // rows),
        arguments=(carried, maps, offsets, problem.sequences, spacing, longest, tokens, heads),
        constants=(keys, values, 64 if keys <= 64 else 128, rows, reverse),
        warps=8,
        stages=3,
        dependent=True,
    )
