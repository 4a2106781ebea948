"""The prefetch role. A short sequence moves little but its states, so the next one should be on its way meanwhile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from deltaflux.device.pools import stride_unit
from deltaflux.ops.delta_rule.hopper.buffers import Buffers
from deltaflux.ops.delta_rule.hopper.walk import Walk, count_turns

_SHORT = gl.constexpr(512)  # Up to this length, what is fetched at the start is still in L2 at the end.


@gluon.jit
def _prefetch(states: gl.tensor, stride: gl.tensor, place: gl.tuple, SIZE: gl.constexpr, PARTS: gl.constexpr) -> None:
    """Bring one program's share of a state into L2."""
    SHARE: gl.constexpr = SIZE // PARTS // 8 * 8
    # With a predicate of the thread's number in place of `elect`, ptxas takes the whole kernel to be divergent.
    code: gl.constexpr = "{ .reg .pred one; elect.sync _|one, -1; @one cp.async.bulk.prefetch.L2.global [$1], $2; }"
    if place[0] >= 0:
        start = states + place[0] * stride * stride_unit(SIZE) + place[1] * SIZE + place[2] * SHARE
        size = gl.to_tensor(SHARE * states.dtype.element_ty.primitive_bitwidth // 8)
        gl.inline_asm_elementwise(code, "=r,l,r", [start, size], gl.int32, False, 1)


@gluon.jit
def prefetch_role(
    buffers: Buffers,
    walk: Walk,
    states: gl.tensor,
    stride: gl.tensor,
    own: gl.tuple,
    following: gl.tuple,
    SIZE: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    """`own` and `following` are the slot or -1, first head and part of this program, and of one a wave later."""
    if states is not None:
        _prefetch(states, stride, own, SIZE, PARTS)
        for turn in range(gl.where(walk.span.length <= _SHORT, count_turns(walk), 0)):
            mbarrier.wait(buffers.entered.index(turn), 0)
            if turn + 1 < count_turns(walk):
                _prefetch(states, stride, (own[0], own[1] + turn + 1, own[2]), SIZE, PARTS)
            else:
                _prefetch(states, stride, following, SIZE, PARTS)
