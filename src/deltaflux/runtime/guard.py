"""The kernel that goes before any kernel on packed sequences.

It asserts that the offsets are valid, and zeroes the output rows that belong to no sequence. The assertion needs
a kernel of its own: it is a function call, and ptxas serialises every wgmma of a kernel that has one.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from deltaflux.device.sequences import offsets_are_valid
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import BAD_OFFSETS

_BLOCK = tl.constexpr(4096)
_MESSAGE = tl.constexpr(BAD_OFFSETS)
_MOST_PROGRAMS = 64


@triton.jit
def _clear(o: tl.tensor, start: tl.tensor, end: tl.tensor) -> None:
    for first in range(start + tl.program_id(0) * _BLOCK, end, tl.num_programs(0) * _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        tl.store(o + index, 0.0, mask=index < end)


@triton.jit(do_not_specialize=["cu_seqlens", "sequences", "tokens"])
def guard_offsets(
    cu_seqlens: tl.tensor, o: tl.tensor, sequences: tl.int32, tokens: tl.int64, ROW: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    if OVERLAP:
        gdc_launch_dependents()
    start, end = tl.load(cu_seqlens).to(tl.int64), tl.load(cu_seqlens + sequences).to(tl.int64)
    for first in range(tl.program_id(0) * 128, sequences + 1, tl.num_programs(0) * 128):
        n = tl.minimum(first + tl.arange(0, 128), sequences)
        valid = offsets_are_valid(tl.load(cu_seqlens + n), tl.load(cu_seqlens + tl.minimum(n + 1, sequences)), tokens)
        tl.device_assert(valid, _MESSAGE)
    if offsets_are_valid(start, end, tokens):
        _clear(o, start * 0, start * ROW)
        _clear(o, end * ROW, tokens * ROW)


def plan(cu_seqlens: Tensor, o: Tensor, overlap: bool) -> Launch:
    """Guard a dense [1, T, H, D] output. With `overlap`, a dependent launch that follows starts at once."""
    _, tokens, heads, columns = o.shape
    return Launch(
        guard_offsets,
        programs=min(1 + tokens // 128, _MOST_PROGRAMS),
        arguments=(cu_seqlens.contiguous(), o, cu_seqlens.shape[0] - 1, tokens),
        constants=(heads * columns, overlap),
        warps=4,
        asserts=True,
    )
