"""Sort packed sequences by length, so that the scan starts the longest first.

The scan starts only when this kernel has ended, so its pairs of programs find every SM free.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from deltaflux.runtime.launch import Launch

_BLOCK = tl.constexpr(32)
_OTHERS = tl.constexpr(128)


@triton.jit
def _lengths(cu_seqlens: tl.tensor, sequence: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    present = sequence < sequences
    return tl.load(cu_seqlens + sequence + 1, mask=present) - tl.load(cu_seqlens + sequence, mask=present)


@triton.jit(do_not_specialize=("cu_seqlens", "sequences"))
def hopper_order(cu_seqlens: tl.tensor, order: tl.tensor, sequences: tl.int32) -> None:
    """A sequence's place is the number that go before it. Whatever the offsets hold, that is a permutation."""
    sequence = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    length, ahead = _lengths(cu_seqlens, sequence, sequences)[:, None], tl.zeros([_BLOCK, _OTHERS], tl.int32)
    for first in range(0, sequences, _OTHERS):
        other = first + tl.arange(0, _OTHERS)[None, :]
        theirs = _lengths(cu_seqlens, other, sequences)
        ahead += ((theirs > length) | ((theirs == length) & (other < sequence[:, None]))) & (other < sequences)
    tl.store(order + tl.sum(ahead, 1), sequence, mask=sequence < sequences)
    gdc_wait()  # For the guard, so that whatever follows this kernel also follows it.


def plan(cu_seqlens: Tensor, order: Tensor, after_guard: bool) -> Launch:
    arguments = (cu_seqlens.contiguous(), order, cu_seqlens.shape[0] - 1)
    return Launch(hopper_order, -(-arguments[2] // _BLOCK.value), arguments, (), warps=4, dependent=after_guard)
