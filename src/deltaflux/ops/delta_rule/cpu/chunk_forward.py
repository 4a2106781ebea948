"""The chunked forward kernel. A task takes a slice of V, for some value heads of one key head, through a sequence."""

from deltaflux.ops.delta_rule.cpu.call import Call, Split, share
from deltaflux.ops.delta_rule.cpu.chunks import (
    CHUNK,
    FIXED,
    GRAM,
    MIX,
    SCORES,
    SINCE,
    WRITES,
    advance,
    load_state,
    load_unit,
    locate_state,
    prefetch_rows,
    prepare_head,
    store_state,
)
from deltaflux.runtime.cpu.kernel import Kernel
from deltaflux.runtime.cpu.sequences import sequence
from deltaflux.runtime.cpu.tiles import contract
from deltaflux.runtime.cpu.vectors import LANES, Rows, jit, vectors
from deltaflux.runtime.cpu.views import locate, read_matrix, write_matrix


def workspace(call: Call, split: Split) -> int:
    return FIXED + CHUNK * (1 + split.span + vectors(call.keys) * (2 + split.members * split.span))


@jit
def _read_out(w: Rows, n: int, recalled: Rows, o: Rows) -> None:
    """O = diag(e) Q S + (G * Q K^T) U. A token never touches a later one, even to multiply it by zero."""
    for i in range(n):
        x = w[SINCE, i] * recalled[i]
        for j in range(i + 1):
            x += w[MIX + i, j] * w[WRITES + j]
        o[i] = x


@jit
def chunk_forward(call: Call, index: int, w: Rows) -> None:
    number, first, _, column, width = share(call, index)
    batch, start, end, slot = sequence(call.table, number)
    depth, panels, key_head = vectors(call.keys) * LANES, vectors(width), first // call.group
    recalled = w + FIXED
    queries = recalled + CHUNK
    keys = queries + depth
    tiles = keys + depth
    states = tiles + panels * CHUNK
    for m in range(call.members):
        address = locate_state(call, call.initial, slot, first + m, column)
        load_state(call, call.initial, address, width, states + m * panels * depth, depth, depth)

    for token in range(start, end, CHUNK):
        n, ahead = min(CHUNK, end - token), min(CHUNK, end - token - CHUNK)
        q, k = locate(call.q, batch, key_head, token, 0), locate(call.k, batch, key_head, token, 0)
        load_unit(call, call.q, q, n, queries, depth, call.scale)
        load_unit(call, call.k, k, n, keys, depth, 1.0)
        contract(w + GRAM, keys, keys, call.keys, n)
        contract(w + SCORES, queries, keys, call.keys, n)
        for m in range(call.members):
            keep, change = prepare_head(call, w, batch, first + m, token, n)
            v, o = locate(call.v, batch, first + m, token, column), locate(call.o, batch, first + m, token, column)
            read_matrix(call.v, v, n, width, tiles, 1, CHUNK)
            for p in range(panels):
                state, tile = states + (m * panels + p) * depth, tiles + p * CHUNK
                prefetch_rows(call.v, v + CHUNK * call.v.row + p * LANES * call.v.column, ahead)
                contract(recalled, queries, state, call.keys, n)
                prefetch_rows(call.o, o + p * LANES * call.o.column, n)
                advance(w, keys, depth, n, state, state, tile, keep, change)
                if m == 0:
                    prefetch_rows(call.q, q + CHUNK * call.q.row + p * LANES * call.q.column, ahead)
                if m == call.members - 1:
                    prefetch_rows(call.k, k + CHUNK * call.k.row + p * LANES * call.k.column, ahead)
                _read_out(w, n, recalled, tile)
            write_matrix(call.o, o, n, width, tiles, 1, CHUNK)

    for m in range(call.members if call.final.address else 0):
        address = locate_state(call, call.final, slot, first + m, column)
        store_state(call, call.final, address, width, states + m * panels * depth, depth, depth)


KERNEL = Kernel(chunk_forward, Call)
