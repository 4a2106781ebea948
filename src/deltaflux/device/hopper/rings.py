"""Rings of mbarriers. Step s of a pipeline completes one phase of barrier s % depth."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


@gluon.jit
def make_ring(DEPTH: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """A step completes when ARRIVALS partitions have arrived; a TMA `expect` counts as one.

    Never make a ring that is not used. The compiler gives its memory to other data, which the hardware can later
    overwrite with its own copy of the barrier.
    """
    ring = gl.allocate_shared_memory(gl.int64, [DEPTH, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(DEPTH):
        mbarrier.init(ring.index(i), count=ARRIVALS)
    return ring


@gluon.jit
def slot(ring: gl.shared_memory_descriptor, step: gl.tensor) -> gl.shared_memory_descriptor:
    """The entry of a ring of barriers or buffers that a step uses."""
    return ring.index((step.to(gl.uint32) % ring.shape[0]).to(gl.int32))


@gluon.jit
def await_step(ring: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    """Wait for a step, given that step - depth is complete. Steps from -depth to -1 count as complete."""
    shifted = (step + 2 * ring.shape[0]).to(gl.uint32)
    mbarrier.wait(slot(ring, shifted), (shifted // ring.shape[0] & 1).to(gl.int32))
