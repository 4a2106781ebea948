"""The chunked forward kernel. A task takes a slice of V, for some value heads of one key head, through a sequence."""

from deltaflux.ops.delta_rule.cpu.call import Call, Split, Task, find_route, find_task, in_slot
from deltaflux.ops.delta_rule.cpu.chunks import (
    CHUNK,
    FIXED,
    MIX,
    SINCE,
    SPARE,
    advance,
    load_chunk,
    load_states,
    multiply,
    prepare_head,
    store_states,
)
from deltaflux.runtime.cpu.kernel import Kernel
from deltaflux.runtime.cpu.panels import clear, fetch_tiles, read_tiles, write_tiles
from deltaflux.runtime.cpu.tiles import add_lower_product
from deltaflux.runtime.cpu.vectors import Rows, jit, out_of_line, vectors
from deltaflux.runtime.cpu.views import integer_at, locate, write_matrix


def workspace(call: Call, split: Split) -> int:
    return FIXED + CHUNK * (1 + split.span + vectors(call.keys) * (2 + split.members * split.span))


@jit
def _read_out(w: Rows, n: int, recalled: Rows, o: Rows) -> None:
    """The tile o changes from Y to O, given Q S."""
    out_of_line()
    for i in range(n):
        recalled[i] *= w[SINCE, i]
    add_lower_product(o, recalled, w + MIX, o)


@jit
def _checkpoint(call: Call, task: Task, number: int, stop: int, done: int, states: Rows) -> int:
    """Keep the state if the sequence's checkpoint `stop` comes after `done` tokens. Returns the next one to come."""
    entry = call.stops + 16 * (number * call.stop_count + stop)
    if stop == call.stop_count or integer_at(entry, 0) != done:
        return stop
    if integer_at(entry, 1) >= 0:
        kept = in_slot(task, integer_at(entry, 1))
        store_states(call, call.checkpoints, kept, states, task.depth)
        load_states(call, call.checkpoints, kept, states, task.depth)  # Storing may spoil the panels.
    return stop + 1


@jit
def chunk_forward(call: Call, index: int, w: Rows) -> None:
    out_of_line()
    task = find_task(call, index)
    batch, start, end, _, first, _, column, width, panels, depth = task
    recalled = w + FIXED
    queries = recalled + CHUNK
    keys = queries + depth
    tiles = keys + depth
    states = tiles + panels * CHUNK
    target, number = find_route(call, index)
    if number < 0:
        clear(tiles, panels)
        for head in range(first, first + call.members):
            write_matrix(call.o, locate(call.o, batch, head, start, column), end - start, width, tiles, 0, 1)
        return
    if task.slot < 0:
        clear(states, call.members * panels * depth)
    else:
        load_states(call, call.initial, task, states, depth)
    early, stop = (panels + 1) // 2, 0
    for token in range(start, end, CHUNK):
        n, key_head = min(CHUNK, end - token), first // call.group
        q, k = locate(call.q, batch, key_head, token, 0), locate(call.k, batch, key_head, token, 0)
        load_chunk(call, w, q, k, n, queries, depth)
        for m in range(call.members):
            keep, change = prepare_head(call, w, batch, first + m, token, n)
            v, o = locate(call.v, batch, first + m, token, column), locate(call.o, batch, first + m, token, column)
            read_tiles(call.v, v, n, width, tiles, CHUNK, False)
            last = m == call.members - 1
            next_v = v + CHUNK * call.v.row - m * call.v.head if last else v + call.v.head
            for p in range(panels):
                # The early panels fetch this output and the next values, and a chunk's last fetch the next q and k.
                one = other = (v, 0, 0)
                if p < early:
                    one = fetch_tiles(call.o, o, width, call.keys, p, early)
                    other = fetch_tiles(call.v, next_v, width, call.keys, p, early)
                elif last:
                    one = fetch_tiles(call.q, q + CHUNK * call.q.row, call.keys, call.keys, p - early, panels - early)
                    other = fetch_tiles(call.k, k + CHUNK * call.k.row, call.keys, call.keys, p - early, panels - early)
                state, tile = states + (m * panels + p) * depth, tiles + p * CHUNK
                multiply(recalled, queries, state, call.keys, n, one)
                multiply(w + SPARE, keys, state, call.keys, n, other)
                advance(w, keys, depth, n, state, state, tile, keep, change)
                _read_out(w, n, recalled, tile)
            write_tiles(call.o, o, n, width, tiles, CHUNK, False)
        stop = _checkpoint(call, task, number, stop, token + n - start, states)
    if target >= 0:
        store_states(call, call.final, in_slot(task, target), states, depth)


KERNEL = Kernel(chunk_forward, Call)
