"""Flags in global memory, by which a kernel hands TMA's stores to a later kernel that overlaps it.

The later kernel starts only when every program of the earlier one has started, so waiting cannot deadlock.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from deltaflux.device.hopper.compat import barrier
from deltaflux.device.hopper.layouts import THREADS
from deltaflux.device.hopper.scheduling import execute


@gluon.jit
def await_stores(PENDING: gl.constexpr) -> None:
    """Wait until all but the last PENDING stores have arrived. `tma.store_wait` waits only until they are read."""
    gl.static_assert(PENDING <= 2)
    execute(("cp.async.bulk.wait_group 0;", "cp.async.bulk.wait_group 1;", "cp.async.bulk.wait_group 2;")[PENDING])


@gluon.jit
def lower_flags(flags: gl.tuple, stride: gl.tensor, count: gl.tensor) -> None:
    """Clear the program's own flags. Only then may it call `gdc_launch_dependents`, to let the later kernel start."""
    for first in range(0, count, 128):
        index = first + gl.arange(0, 128, THREADS)
        for i in gl.static_range(len(flags)):
            gl.store(flags[i] + index * stride, 0, mask=index < count)
    execute("fence.acq_rel.gpu;")
    barrier()


@gluon.jit
def raise_flags(flags: gl.tuple, offset: gl.tensor) -> None:
    """For a role of one warp, after `await_stores`."""
    execute("fence.proxy.async.global; bar.warp.sync -1; fence.acq_rel.gpu;")
    for i in gl.static_range(len(flags)):
        gl.inline_asm_elementwise("st.relaxed.gpu.global.b32 [$1], 1;", "=r,l", [flags[i] + offset], gl.int32, False, 1)


@gluon.jit
def read_flags(flags: gl.tensor, count: gl.tensor) -> gl.tensor:
    """The first 32, for `await_flags`. Reading them early hides the latency."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.load(flags + gl.minimum(gl.arange(0, 32, LAYOUT), count - 1), volatile=True)


@gluon.jit
def await_flags(flags: gl.tensor, count: gl.tensor, seen: gl.tensor) -> None:
    """Before the TMA loads of what they stand for. Every warp looks at all of them."""
    code: gl.constexpr = """{
        .reg .pred up;
        setp.ne.b32 up, $2, 0;
        poll: @!up ld.relaxed.gpu.global.b32 $0, [$1];
        @!up setp.ne.b32 up, $0, 0;
        @!up nanosleep.u32 200;
        @!up bra poll;
    }"""
    LAYOUT: gl.constexpr = seen.type.layout
    for first in range(0, count, 32):
        index = gl.minimum(first + gl.arange(0, 32, LAYOUT), count - 1)
        gl.inline_asm_elementwise(code, "=&r,l,r", [flags + index, gl.where(first == 0, seen, 0)], gl.int32, False, 1)
    execute("bar.warp.sync -1; fence.acquire.gpu; fence.proxy.async.global;")
