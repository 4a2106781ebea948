"""The chunked scan as one warp-specialised kernel, forward or in reverse.

A program runs one value head of one sequence, or a slice of its value columns, or a piece of its tokens. Matrices are
transposed, with tokens along columns, so the state S [V, K] is a left operand and never leaves registers.
docs/kernels.md has the equations.

Role  Warps  Copies  Waits for  Writes                       Signals
copy  1      1       done       q, k, v; o to global memory  loaded
gate  2      1       done       G and beta                   loaded
tile  4      2 or 1  loaded     T, P and the scan's vectors  ready
scan  4      1 or 2  ready      o, over v                    done

Rings are indexed by step, which in reverse starts at the last chunk. Programs wait only for earlier launches.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from deltaflux.device.gates import head_gates
from deltaflux.device.hopper.chunks import Span
from deltaflux.device.hopper.flags import lower_flags
from deltaflux.device.segments import STEP, cuts_of, piece_bounds, sequence_at
from deltaflux.device.sequences import first_block
from deltaflux.device.states import saved_slot
from deltaflux.ops.delta_rule.hopper.buffers import allocate_buffers
from deltaflux.ops.delta_rule.hopper.feeds import copy_role, gate_role
from deltaflux.ops.delta_rule.hopper.scan import Ends, Outputs, scan_role
from deltaflux.ops.delta_rule.hopper.steps import Saving
from deltaflux.ops.delta_rule.hopper.tiles import tile_role
from deltaflux.ops.delta_rule.kernel_arguments import VARYING


@gluon.jit(do_not_specialize=("edges", "sequences", "cuts", "spacing", "longest", *VARYING))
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
    carried: gl.tensor,
    maps: gl.tensor,
    flags: gl.tensor,
    edges: gl.int32,
    sequences: gl.int32,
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
    STAGES: gl.constexpr,
    TILE_STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    REVERSE: gl.constexpr,
) -> None:
    """With `o`, programs run the piece after each cut and then the first of each sequence.

    Without it they summarise the piece that leads to each cut: into `carried` goes its result from a zero state, and
    into `maps` the matrix that multiplies the state it really starts from. That matrix is the result from the identity
    with v = 0, so it is further value columns, beyond the end of v.

    `flags` tell the gradient kernel which blocks the reverse scan has finished.
    """
    SUMMARY: gl.constexpr = o is None
    COLUMNS: gl.constexpr = 64 * SCANS
    VALUE_PARTS: gl.constexpr = (V + COLUMNS - 1) // COLUMNS
    PARTS: gl.constexpr = VALUE_PARTS + (0 if maps is None else (K + COLUMNS - 1) // COLUMNS)
    if REVERSE or cu_seqlens is None:  # noqa: SIM102
        if SUMMARY or cuts == 0:
            gdc_wait()  # No launch of this call comes before this one, so the inputs may not be ready.
    if SUMMARY:
        gdc_launch_dependents()
    unit, column = gl.program_id(0) // PARTS // heads, gl.program_id(0) % PARTS * COLUMNS
    head, sequence = gl.program_id(0) // PARTS % heads, unit - cuts
    if unit < cuts:
        sequence = sequence_at(cu_seqlens, (unit + 1) * spacing, sequences, tokens)
    own = cuts_of(cu_seqlens, sequence, tokens, spacing, longest)
    rank = unit + 1 - own.first
    piece = gl.where(unit < cuts, rank + (1 if REVERSE or not SUMMARY else 0), 0)
    opens, closes = piece == (own.count if REVERSE else 0), piece == (0 if REVERSE else own.count)
    wanted = ((unit >= cuts) | ((rank >= 0) & (rank < own.count))) & ((column < V) | ~opens)
    if wanted:
        first, end = piece_bounds(own, piece)
        batch, start, length = own.span[0], own.span[1] + first, end - first
        g_strides, beta_strides = (g_batch, g_token, g_head), (beta_batch, beta_token, beta_head)
        gates = head_gates(g, beta, A_log, dt_bias, g_strides, beta_strides, batch, start, head)
        buffers = allocate_buffers(k.dtype, k.block_type.shape[3], STAGES, TILE_STAGES, SCANS, states is not None)
        fence_async_shared()

        span, cut = Span(batch, start, length), unit if SUMMARY else own.first + piece - (1 if REVERSE else 2)
        ends = Ends(
            initial_state, final_state, carried, maps, sequence * heads + head, cut * heads + head, opens, closes
        )
        place = ((batch.to(gl.int64) * tokens + start) * heads + head) * V
        outputs, saving = Outputs(o, y, place, heads * V), None
        if states is not None:
            entry = saved_slot(edges, sequence, own.span, tokens, end if REVERSE else first, STEP)
            saving = Saving(states if REVERSE else y_chunks, states, entry, edges + (own.origin + first) // STEP, head)
        own_flags, stride = None, heads * PARTS
        if flags is not None:
            block = first_block(cu_seqlens, sequence, own.span[1], tokens, STEP) + first // STEP
            own_flags = flags + block * stride + head * PARTS + column // COLUMNS
            lower_flags(own_flags, stride, gl.cdiv(length, STEP))
        # The second of the four warpgroups takes the other 64 columns, or else every other chunk's tiles.
        gl.warp_specialize(
            [
                (scan_role, (buffers, ends, outputs, saving, span, column, K, V, V_FIRST, REVERSE, 0)),
                (scan_role, (buffers, ends, outputs, saving, span, column, K, V, V_FIRST, REVERSE, 1))
                if SCANS == 2
                else (tile_role, (buffers, length, scale, 1, 2, L2NORM, REVERSE, SUMMARY)),
                (tile_role, (buffers, length, scale, 0, 3 - SCANS, L2NORM, REVERSE, SUMMARY)),
                (
                    copy_role,
                    (buffers, q, k, v, o_chunks, span, head // group, head, column, own_flags, stride, REVERSE),
                ),
                (gate_role, (buffers, gates, length, A_log is not None, BETA_RANGE, REVERSE)),
            ],
            [4, 4, 1, 2],
            [REGISTERS[0], REGISTERS[1], 24, 24],
        )
    gdc_wait()  # For the kernels that this one overlaps, so that whatever follows it also follows them.
