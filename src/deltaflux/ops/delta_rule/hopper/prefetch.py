"""The prefetch role. A short sequence moves little but its states, so the next one should be on its way meanwhile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from deltaflux.device.hopper.chunks import CHUNK
from deltaflux.device.hopper.rings import await_step
from deltaflux.device.pools import stride_unit
from deltaflux.ops.delta_rule.hopper.buffers import Buffers


@gluon.jit
def prefetch_role(
    buffers: Buffers,
    length: gl.tensor,
    states: gl.tensor,
    stride: gl.tensor,
    later: gl.tuple,
    SIZE: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:
    """Bring a later program's share of an initial state into L2. `later` is its slot or -1, and its number there.

    After a longer piece, the state would have left L2 again.
    """
    SHARE: gl.constexpr = SIZE // PARTS // 8 * 8
    # With a predicate of the thread's number in place of `elect`, ptxas takes the whole kernel to be divergent.
    code: gl.constexpr = "{ .reg .pred one; elect.sync _|one, -1; @one cp.async.bulk.prefetch.L2.global [$1], $2; }"
    slot, program = later
    if states is not None:  # noqa: SIM102
        if (slot >= 0) & (length > 0) & (length <= buffers.k.shape[0] * CHUNK):
            await_step(buffers.loaded, length * 0)
            start = states + slot * stride * stride_unit(SIZE) + program // PARTS * SIZE + program % PARTS * SHARE
            size = gl.to_tensor(SHARE * states.dtype.element_ty.primitive_bitwidth // 8)
            gl.inline_asm_elementwise(code, "=r,l,r", [start, size], gl.int32, False, 1)
