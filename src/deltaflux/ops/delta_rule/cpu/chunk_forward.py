"""The chunked forward kernel. A task takes a slice of V, for some value heads of one key head, through a sequence."""

from deltaflux.ops.delta_rule.cpu.call import Call, Split, find_task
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
from deltaflux.runtime.cpu.panels import fetch_tiles, read_tiles, write_tiles
from deltaflux.runtime.cpu.tiles import add_lower_product
from deltaflux.runtime.cpu.vectors import Rows, jit, out_of_line, vectors
from deltaflux.runtime.cpu.views import locate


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
def chunk_forward(call: Call, index: int, w: Rows) -> None:
    out_of_line()
    task = find_task(call, index)
    batch, start, end, _, first, _, column, width, panels, depth = task
    recalled = w + FIXED
    queries = recalled + CHUNK
    keys = queries + depth
    tiles = keys + depth
    states = tiles + panels * CHUNK
    load_states(call, call.initial, task, states, depth)
    early = (panels + 1) // 2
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
    store_states(call, call.final, task, states, depth)


KERNEL = Kernel(chunk_forward, Call)
