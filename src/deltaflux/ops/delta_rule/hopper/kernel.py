"""The chunked scan as one warp-specialised kernel, forward or in reverse.

A program runs one value head of one sequence, or a slice of its value columns, or a piece of its tokens. Matrices are
transposed, with tokens along columns, so the state S [V, K] is a left operand and never leaves registers.
docs/kernels.md has the equations.

Role      Warps  Copies  Waits for        Writes                             Signals
copy      1      1       done             q, k, v; o and Y to global memory  loaded for q and k, ready for v
gate      1      1       done             G and beta; zeros                  loaded, cleared
tile      4      1 or 2  loaded, cleared  The scan's vectors, T and P        ready, inverted
scan      4      1 or 2  ready, inverted  o over v, and Y over q             queried, done
prefetch  1      1       loaded

Rings are indexed by step, which in reverse starts at the last chunk. Programs wait only for earlier launches.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from deltaflux.device.gates import head_gates
from deltaflux.device.hopper.chunks import Span
from deltaflux.device.hopper.flags import lower_flags
from deltaflux.device.pools import find_route
from deltaflux.device.segments import STEP, cuts_of, piece_bounds, sequence_of
from deltaflux.device.sequences import first_block
from deltaflux.device.states import saved_slot
from deltaflux.ops.delta_rule.hopper.buffers import allocate_buffers
from deltaflux.ops.delta_rule.hopper.ends import Ends, Pieces, Stops
from deltaflux.ops.delta_rule.hopper.feeds import copy_role, gate_role
from deltaflux.ops.delta_rule.hopper.prefetch import prefetch_role
from deltaflux.ops.delta_rule.hopper.scan import Outputs, scan_role
from deltaflux.ops.delta_rule.hopper.steps import Saving
from deltaflux.ops.delta_rule.hopper.tiles import tile_role
from deltaflux.ops.delta_rule.kernel_arguments import POOL_VARYING, VARYING

_COUNTS = (
    "edges",
    "sequences",
    "processors",
    "waits",
    "by_cut",
    "narrow",
    "shortest",
    "ordered",
    "cuts",
    "spacing",
    "longest",
)


@gluon.jit(do_not_specialize=(*_COUNTS, *POOL_VARYING, *VARYING))
def hopper_chunk_scan(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    o_chunks: tma.tensor_descriptor,
    y_chunks: tma.tensor_descriptor,
    states: tma.tensor_descriptor,
    o: gl.tensor,
    y: gl.tensor,
    final_state: gl.tensor,
    initial_state: gl.tensor,
    state_stride: gl.int64,
    checkpoints: gl.tensor,
    checkpoint_stride: gl.int64,
    reads: gl.tensor,
    read_stride: gl.int64,
    writes: gl.tensor,
    write_stride: gl.int64,
    fresh: gl.tensor,
    padding: gl.int64,
    pool_size: gl.int64,
    stop_tokens: gl.tensor,
    stop_slots: gl.tensor,
    stop_count: gl.int32,
    stop_rows: gl.int64,
    carried: gl.tensor,
    maps: gl.tensor,
    order: gl.tensor,
    flags: gl.tensor,
    edges: gl.int32,
    sequences: gl.int32,
    processors: gl.int32,
    waits: gl.int32,
    by_cut: gl.int32,
    narrow: gl.int32,
    shortest: gl.int32,
    ordered: gl.int32,
    cuts: gl.int32,
    spacing: gl.int32,
    longest: gl.int32,
    g: gl.tensor,
    beta: gl.tensor,
    A_log: gl.tensor,
    dt_bias: gl.tensor,
    cu_seqlens: gl.tensor,
    g_batch: gl.int64,
    g_token: gl.int64,
    g_head: gl.int64,
    beta_batch: gl.int64,
    beta_token: gl.int64,
    beta_head: gl.int64,
    tokens: gl.int32,
    heads: gl.int32,
    group: gl.int32,
    scale: gl.float32,
    K: gl.constexpr,
    V: gl.constexpr,
    L2NORM: gl.constexpr,
    BETA_RANGE: gl.constexpr,
    V_FIRST: gl.constexpr,
    SCANS: gl.constexpr,
    TILES: gl.constexpr,
    DEPTHS: gl.constexpr,
    WARPS: gl.constexpr,
    REGISTERS: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    """Programs run the opening piece of each sequence that the `Schedule` gives to this configuration, in `order`.

    With `by_cut` they run the piece that starts at each cut, from the state in `carried`. Without `o` they summarise
    the pieces between two cuts: into `carried` goes the result from a zero state, and into `maps` the matrix that
    multiplies the true one. That matrix is the result from the identity with v = 0, so it is further value columns.

    `flags` tell the gradient kernel which blocks the reverse scan has finished.
    """
    SUMMARY: gl.constexpr = o is None
    COLUMNS: gl.constexpr = 64 * SCANS
    SLICES: gl.constexpr = (V + 63) // 64
    PARTS: gl.constexpr = (V + COLUMNS - 1) // COLUMNS + (0 if maps is None else (K + COLUMNS - 1) // COLUMNS)
    BOUNDED: gl.constexpr = L2NORM and BETA_RANGE > 0 and A_log is not None  # Then no entry of T exceeds 2.
    if waits:
        gdc_wait()
    slots, programs = (reads, read_stride, writes, write_stride, fresh, padding, pool_size), heads * PARTS
    unit, program = gl.program_id(0) // programs, gl.program_id(0) % programs
    head, column, sequence = program // PARTS, program % PARTS * COLUMNS, unit
    # The program that starts a wave later, or else the last.
    later = gl.minimum(gl.program_id(0) + processors, gl.num_programs(0) - 1)
    later_sequence = gl.minimum(later // programs, sequences - 1)
    if by_cut:
        sequence = sequence_of(cu_seqlens, unit + 1, spacing, sequences, tokens)
    elif not SUMMARY:  # noqa: SIM102
        if ordered:
            sequence = gl.load(order + unit, volatile=True)
            later_sequence = gl.load(order + later_sequence, volatile=True)
    own = cuts_of(cu_seqlens, sequence, tokens, spacing, longest)
    buffers = allocate_buffers(k.dtype, k.block_type.shape[3], DEPTHS, SCANS, states is not None, REVERSE)
    fence_async_shared()
    rank, opens = unit + 1 - own.first, by_cut == 0
    piece = gl.where(opens, own.count if REVERSE else 0, rank + (1 if SUMMARY or not REVERSE else 0))
    route = find_route(slots, sequence)
    assigned = SUMMARY or ((unit < narrow) & (own.span[2] > shortest)) == (SCANS == 1)
    if gl.where(opens, assigned, (rank >= 0) & (rank < own.count - SUMMARY)) & ~route.padding:
        ahead = opens & (later == gl.program_id(0) + processors)
        following = (gl.where(ahead, find_route(slots, later_sequence).source, -1), later % programs)
        first, end = piece_bounds(own, piece)
        batch, start, length = own.span[0], own.span[1] + first, end - first
        g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
        gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)

        # The piece lies between cuts `before` and `before + 1`, counted from 0.
        span, before, closes = Span(batch, start, length), own.first + piece - 2, piece == (0 if REVERSE else own.count)
        source, target = before + REVERSE, gl.where(opens & SUMMARY, sequence, before + 1 - REVERSE)
        pieces = Pieces(carried, maps, source * heads + head, target * heads + head, opens, closes)
        stops = Stops(checkpoints, checkpoint_stride, (stop_tokens, stop_slots, stop_count, stop_rows), sequence, first)
        ends = Ends(initial_state, final_state, state_stride, route.source, route.target, head, pieces, stops)
        first_row = ((batch.to(gl.int64) * tokens + start) * heads + head) * V
        outputs, saving = Outputs(o, y, first_row, heads * V), None
        if states is not None:
            entry = saved_slot(edges, sequence, own.span, tokens, end if REVERSE else first, STEP)
            saving = Saving(states, entry, edges + (own.origin + first) // STEP, head)
        own_flags, stride, place = None, heads * SLICES, (head // group, head, column)
        if flags is not None:
            block = first_block(cu_seqlens, sequence, own.span[1], tokens, STEP) + first // STEP
            own_flags = flags + block * stride + head * SLICES + column // 64
            own_flags = (own_flags, own_flags + (column + 64 < V))[:SCANS]
            lower_flags(own_flags, stride, gl.cdiv(length, STEP))
        gdc_launch_dependents()
        gl.warp_specialize(
            [
                (scan_role, (buffers, ends, outputs, saving, span, column, K, V, V_FIRST, REVERSE, i))
                if i < SCANS
                else (tile_role, (buffers, length, scale, BOUNDED, i - SCANS, TILES, L2NORM, REVERSE, SUMMARY))
                if i < SCANS + TILES
                else (copy_role, (buffers, q, k, v, o_chunks, y_chunks, span, place, own_flags, stride, REVERSE))
                if i == SCANS + TILES
                else (gate_role, (buffers, gates, length, A_log is not None, BETA_RANGE, REVERSE))
                if i == SCANS + TILES + 1
                else (prefetch_role, (buffers, length, initial_state, state_stride, following, K * V, PARTS))
                for i in (0, 1, 2, 3, 4, 5, 6)[: SCANS + TILES + 3]
            ],
            WARPS,
            REGISTERS,
        )
    if gl.program_id(0) == gl.num_programs(0) - 1:
        gdc_launch_dependents()
        gdc_wait()  # For the kernels that this one overlaps, so that whatever follows it also follows them.
