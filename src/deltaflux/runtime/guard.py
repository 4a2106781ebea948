"""Guard a kernel on packed sequences: assert that the offsets are valid, and zero the output rows of no sequence.

The assertion is a function call, and ptxas serialises every wgmma of a kernel that has one. So the chunked kernels
launch the guard before themselves, while others call `guard_packed`.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from deltaflux.device.sequences import offsets_are_valid
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import BAD_OFFSETS

_MESSAGE = tl.constexpr(BAD_OFFSETS)
_BLOCK = tl.constexpr(128)
_MOST_PROGRAMS = 64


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
            for first in range(0, heads * V, 4 * _BLOCK):
                place = first + tl.arange(0, 4 * _BLOCK)
                tl.store(row + place // V * o_strides[1] + place % V * o_strides[2], 0.0, mask=place < heads * V)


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


def plan(cu_seqlens: Tensor | None, o: Tensor, overlap: bool) -> list[Launch]:
    """What goes before a kernel with a dense output. With `overlap`, a dependent launch after it starts at once."""
    if cu_seqlens is None:
        return []
    _, tokens, heads, columns = o.shape
    launch = Launch(
        guard_offsets,
        programs=min(1 + tokens // 128, _MOST_PROGRAMS),
        arguments=(cu_seqlens.contiguous(), o, cu_seqlens.shape[0] - 1, tokens, heads),
        constants=(columns, overlap),
        warps=4,
        asserts=True,
    )
    return [launch]
