"""The chunked forward kernel. A task takes a slice of V, for some value heads of one key head, through a sequence."""

from deltaflux.ops.delta_rule.cpu.call import Call, Split, find_task
from deltaflux.ops.delta_rule.cpu.chunks import (
    CHUNK,
    FIXED,
    GRAM,
    MIX,
    SCORES,
    SINCE,
    advance,
    load_states,
    load_unit,
    multiply,
    prepare_head,
    store_states,
)
from deltaflux.runtime.cpu.kernel import Kernel
from deltaflux.runtime.cpu.panels import prefetch_tiles, read_tiles, write_tiles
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
    for token in range(start, end, CHUNK):
        n, ahead = min(CHUNK, end - token), min(CHUNK, end - token - CHUNK)
        q, k = (
            locate(call.q, batch, first // call.group, token, 0),
            locate(call.k, batch, first // call.group, token, 0),
        )
        load_unit(call, call.q, q, n, queries, depth, call.scale)
        load_unit(call, call.k, k, n, keys, depth, 1.0)
        multiply(w + GRAM, keys, keys, call.keys, n)
        multiply(w + SCORES, queries, keys, call.keys, n)
        for m in range(call.members):
            keep, change = prepare_head(call, w, batch, first + m, token, n)
            v, o = locate(call.v, batch, first + m, token, column), locate(call.o, batch, first + m, token, column)
            read_tiles(call.v, v, n, width, tiles, CHUNK, False)
            for p in range(panels):
                part, parts = m * panels + p, call.members * panels
                state, tile = states + part * depth, tiles + p * CHUNK
                prefetch_tiles(call.v, v + CHUNK * call.v.row, ahead, width, p, panels)
                multiply(recalled, queries, state, call.keys, n)
                prefetch_tiles(call.o, o, n, width, p, panels)
                advance(w, keys, depth, n, state, state, tile, keep, change)
                prefetch_tiles(call.q, q + CHUNK * call.q.row, ahead, call.keys, part, parts)
                _read_out(w, n, recalled, tile)
                prefetch_tiles(call.k, k + CHUNK * call.k.row, ahead, call.keys, part, parts)
            write_tiles(call.o, o, n, width, tiles, CHUNK, False)
    store_states(call, call.final, task, states, depth)


KERNEL = Kernel(chunk_forward, Call)
