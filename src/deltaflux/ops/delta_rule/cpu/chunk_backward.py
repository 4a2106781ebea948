"""The backward kernel. Its tasks are those of the chunked forward kernel.

A task runs forward once, keeping the state at the start of each segment of chunks. It then takes the segments in
reverse: it runs one forward, keeping a snapshot of each chunk's S and Y, and goes back through those.
"""

from deltaflux.ops.delta_rule.cpu import chunks
from deltaflux.ops.delta_rule.cpu.call import Call, Split, Task, find_task
from deltaflux.ops.delta_rule.cpu.chunks import CHUNK
from deltaflux.ops.delta_rule.cpu.gradients import KEYS, PANELS, TILES, Backward, backward_chunk
from deltaflux.runtime.cpu.kernel import Kernel
from deltaflux.runtime.cpu.panels import fetch_rows, prefetch_tiles, read_tiles
from deltaflux.runtime.cpu.vectors import Rows, jit, out_of_line, vectors
from deltaflux.runtime.cpu.views import locate


def snapshot_size(call: Call, split: Split) -> int:
    """Each panel of a state is followed by its tile of Y."""
    return split.members * split.span * CHUNK * (vectors(call.keys) + 1)


def workspace(call: Call, split: Split, segment: int, longest: int) -> int:
    """`segment` and `longest` count chunks."""
    snapshots = 1 + segment + -(-longest // segment)
    return PANELS + CHUNK * (TILES * vectors(call.keys) + split.span) + snapshots * snapshot_size(call, split)


@jit
def _forward_chunk(call: Call, w: Rows, task: Task, token: int, n: int, old: Rows, new: Rows) -> None:
    """From one snapshot's state to another's, leaving Y in the first."""
    out_of_line()
    batch, _, _, _, first, _, column, width, panels, depth = task
    keys, pitch, k = w + PANELS + KEYS * depth, depth + CHUNK, locate(call.k, batch, first // call.group, token, 0)
    chunks.load_unit(call, call.k, k, n, keys, depth, 1.0)
    chunks.multiply(w + chunks.GRAM, keys, keys, call.keys, n, (k, 0, 0))
    for m in range(call.members):
        keep, change = chunks.prepare_head(call, w, batch, first + m, token, n)
        v = locate(call.v, batch, first + m, token, column)
        read_tiles(call.v, v, n, width, old + (m * panels * pitch + depth), pitch, False)
        for p in range(panels):
            place = (m * panels + p) * pitch
            prefetch_tiles(call.v, v + CHUNK * call.v.row, n, width, p, panels)
            prefetch_tiles(call.k, k + CHUNK * call.k.row, n, call.keys, m * panels + p, call.members * panels)
            chunks.multiply(
                w + chunks.SPARE, keys, old + place, call.keys, n, fetch_rows(new + (place + pitch), pitch, call.keys)
            )
            chunks.advance(w, keys, depth, n, old + place, new + place, old + place + depth, keep, change)


@jit
def chunk_backward(b: Backward, index: int, w: Rows) -> None:
    out_of_line()
    call, segment = b.call, b.segment
    task = find_task(call, index)
    count, pitch = vectors(task.end - task.start), task.depth + CHUNK
    segments, size = (count + segment - 1) // segment, call.members * task.panels * pitch
    # After D come the snapshots of a segment's later chunks and of its end, and then those that start each segment.
    d = w + PANELS + TILES * task.depth + task.panels * CHUNK
    starts = d + (1 + segment) * size
    chunks.load_states(call, call.final, task, d, pitch)
    chunks.load_states(call, call.initial, task, starts, pitch)

    for s in range(segments - 1):
        for c in range(segment):
            old, new = starts + (s + min(c, 1)) * size, starts + (s + 1) * size
            _forward_chunk(call, w, task, task.start + (s * segment + c) * CHUNK, CHUNK, old, new)
    for s in range(segments - 1, -1, -1):
        origin, length = task.start + s * segment * CHUNK, min(segment, count - s * segment)
        for c in range(length):
            snapshot, token = d + c * size if c else starts + s * size, origin + c * CHUNK
            _forward_chunk(call, w, task, token, min(CHUNK, task.end - token), snapshot, d + (c + 1) * size)
        for c in range(length - 1, -1, -1):
            snapshot, token = d + c * size if c else starts + s * size, origin + c * CHUNK
            backward_chunk(b, w, task, token, min(CHUNK, task.end - token), snapshot, d)
    chunks.store_states(call, b.initial, task, d, pitch)


KERNEL = Kernel(chunk_backward, Backward)
