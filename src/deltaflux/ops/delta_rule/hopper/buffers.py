"""What the roles of the scan kernel share. `kernel` has the protocol."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from deltaflux.device.hopper.chunks import CHUNK
from deltaflux.device.hopper.compat import reinterpret
from deltaflux.device.hopper.layouts import SHARED_ROW, SHARED_TILE, SHARED_VECTOR
from deltaflux.device.hopper.rings import make_ring, slot


class Vectors(NamedTuple):
    """Rings of float32 vectors, each with an entry for every token of a chunk."""

    # From the gate role.
    gate: gl.shared_memory_descriptor  # The running sum of g.
    total: gl.shared_memory_descriptor  # Its last value, in every entry.
    beta: gl.shared_memory_descriptor
    # From the tile role to itself, which turns rows into columns.
    key: gl.shared_memory_descriptor
    query: gl.shared_memory_descriptor
    # From the tile role to the scan role, which multiplies by them.
    recall: gl.shared_memory_descriptor  # For S K^T.
    read: gl.shared_memory_descriptor  # For S Q^T, or in reverse dO.
    write: gl.shared_memory_descriptor  # For Y, on its way to the state.
    mix: gl.shared_memory_descriptor  # For Y, on its way to the output; float16 only.
    output: gl.shared_memory_descriptor  # For O in float16, and in reverse for Z on its way to dV.


_VECTORS = gl.constexpr(len(Vectors._fields))


class Buffers(NamedTuple):
    """Rings in shared memory, indexed by step."""

    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.tuple  # One ring for each scan role, which overwrites v with the output.
    staging: gl.tuple  # In training, the tiles through which each scan role saves its state.
    spare: gl.shared_memory_descriptor  # For the Y that q has no room for, if K is 64 or less.
    inverse: gl.shared_memory_descriptor
    scores: gl.shared_memory_descriptor
    vectors: Vectors
    overflow: gl.shared_memory_descriptor  # For each thread of a tile role: NaN if the inverse overflowed, or zero.
    loaded: gl.shared_memory_descriptor
    cleared: gl.shared_memory_descriptor  # Only for the short chunk.
    ready: gl.shared_memory_descriptor
    inverted: gl.shared_memory_descriptor
    queried: gl.tuple  # One ring where Y is saved: every scan role has read q.
    done: gl.shared_memory_descriptor


@gluon.jit
def allocate_buffers(
    dtype: gl.constexpr,
    WIDTH: gl.constexpr,
    DEPTHS: gl.constexpr,
    SCANS: gl.constexpr,
    SAVING: gl.constexpr,
    REVERSE: gl.constexpr,
) -> Buffers:
    """DEPTHS are those of q, k and the vectors; of v; and of T and P."""
    STAGES: gl.constexpr = DEPTHS[0]
    # Every ring is its own allocation: the compiler puts a barrier between accesses to the same one.
    vectors, values, staging = (), (), ()
    for _ in gl.static_range(_VECTORS):
        vectors += (gl.allocate_shared_memory(gl.float32, [STAGES, CHUNK], SHARED_VECTOR),)
    for _ in gl.static_range(SCANS):
        values += (gl.allocate_shared_memory(dtype, [DEPTHS[1], CHUNK, 64], SHARED_TILE),)
        if SAVING:
            staging += (gl.allocate_shared_memory(dtype, [WIDTH // 64, CHUNK, 64], SHARED_TILE),)
    return Buffers(
        gl.allocate_shared_memory(dtype, [STAGES, CHUNK, WIDTH], SHARED_TILE),
        gl.allocate_shared_memory(dtype, [STAGES, CHUNK, WIDTH], SHARED_TILE),
        values,
        staging,
        gl.allocate_shared_memory(dtype, [STAGES, CHUNK, 64], SHARED_TILE),
        gl.allocate_shared_memory(dtype, [DEPTHS[2], CHUNK, CHUNK], SHARED_TILE),
        gl.allocate_shared_memory(dtype, [DEPTHS[2], CHUNK, CHUNK], SHARED_TILE),
        Vectors(*vectors),
        gl.allocate_shared_memory(gl.float32, [2, 128], SHARED_ROW),
        make_ring(STAGES, 2),
        make_ring(1, 1),
        make_ring(STAGES, 2),
        make_ring(STAGES, 1),
        (make_ring(STAGES, SCANS),) if SAVING and not REVERSE else (),
        make_ring(STAGES, SCANS),
    )


@gluon.jit
def solved_slot(buffers: Buffers, step: gl.tensor, PART: gl.constexpr) -> gl.shared_memory_descriptor:
    """Where a scan role leaves Y: in one of the panels of 64 columns that q is stored as."""
    STAGES: gl.constexpr = buffers.q.shape[0]
    PANELS: gl.constexpr = buffers.q.shape[2] // 64
    if PART < PANELS:
        panels = reinterpret(buffers.q, buffers.q.dtype, [STAGES * PANELS, CHUNK, 64], SHARED_TILE)
        return slot(panels, step * PANELS + PART)
    else:
        return slot(buffers.spare, step)
