"""`chunk_fwd_h` as two roles that take turns.

A program carries VALUES columns of one head's state S [K, V] through one sequence. A chunk is two dependent products.
Each has a role of four warps, which fetches and prepares its large operand while the other role multiplies. The
products are warp-level ones, which unlike wgmma take a transposed float32 operand.

Role    Waits for  Computes                                       Publishes
recall  state      v_new = u - w S, Y = exp(G_last - G) v_new     update, Y
write   update     S <- exp(G_last) S + k^T Y                     state, S

Each role has read the other's buffer before it publishes, so neither buffer needs a second copy.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from deltaflux.device.gates import LOG2_E, decay_parts
from deltaflux.device.hopper.compat import barrier
from deltaflux.device.hopper.layouts import PANEL
from deltaflux.device.hopper.rings import slot
from deltaflux.device.sequences import first_block, sequence_bounds
from deltaflux.ops.stages.hopper.tiles import (
    as_accumulator,
    fetch,
    fetch_gate,
    indices,
    left_operand,
    make_exchange,
    memory_layout,
    multiply,
    publish,
    run_length,
    store,
    swizzled,
)
from deltaflux.ops.stages.kernel_arguments import VARYING, guarded, padded
from deltaflux.ops.stages.portable.states import count_programs, describe
from deltaflux.ops.stages.portable.tiles import CHUNK, Chunk, exp, spare_entries, tile_pointers
from deltaflux.ops.stages.problems import States
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch

_ROWS = gl.constexpr(gl.SliceLayout(1, PANEL.value))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _later(first: Chunk, chunks: gl.tensor) -> Chunk:
    return Chunk(first.token + chunks * CHUNK, first.count - chunks * CHUNK)


@gluon.jit
def _state(number: gl.tensor, K: gl.constexpr) -> Chunk:
    """One of a series of [K, V] states, as a chunk of K rows."""
    return Chunk(number.to(gl.int64) * K, gl.to_tensor(K))


@gluon.jit
def _recall_role(
    tensors: gl.tuple,
    exchanges: gl.tuple,
    place: gl.tuple,
    PITCHES: gl.constexpr,
    HEADS: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    PRECISION: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Without an initial state, the first chunk has no product and the first state is not published."""
    w, u, G, initial_state, v_new = tensors
    state, update = exchanges
    first, chain, _, column = place
    VALUES: gl.constexpr = state.tile.shape[0]
    KEYS: gl.constexpr = state.tile.shape[1]
    SKIP: gl.constexpr = 1 if initial_state is None else 0
    dtype: gl.constexpr = w.dtype.element_ty
    ws = gl.allocate_shared_memory(dtype, [STAGES, CHUNK, KEYS], swizzled(KEYS, dtype))
    us = gl.allocate_shared_memory(dtype, [STAGES, CHUNK, VALUES], swizzled(VALUES, dtype, run_length(VALUES, dtype)))
    gates = gl.allocate_shared_memory(gl.float32, [STAGES, 2 * CHUNK], _PLAIN)
    head = chain % HEADS
    for c in range(-STAGES, gl.cdiv(first.count, CHUNK)):
        if c >= 0:
            async_copy.wait_group(STAGES - 1)
            barrier()
            v, gate = as_accumulator(slot(us, c).load(memory_layout(CHUNK, VALUES, dtype)), dtype), slot(gates, c)
            until_end = exp(gate.slice(CHUNK, CHUNK).load(_ROWS) - gate.slice(0, CHUNK).load(_ROWS))[:, None]
            if c >= SKIP:
                v -= multiply(left_operand(slot(ws, c), K, PRECISION), state, c - SKIP, dtype, v)
            publish(update, v * until_end, dtype, PRECISION)
            store(v_new, HEADS * V, V, _later(first, c), head, column, v, dtype)
        new, chunk = c + STAGES, _later(first, c + STAGES)
        if chunk.count > 0:
            fetch(slot(us, new), u, PITCHES[2], V, chunk, head, column)
            fetch_gate(slot(gates, new), G, HEADS, chunk, head, 0)
            if new >= SKIP:
                fetch(slot(ws, new), w, PITCHES[1], K, chunk, head, 0)
        async_copy.commit_group()


@gluon.jit
def _write_role(
    tensors: gl.tuple,
    exchanges: gl.tuple,
    place: gl.tuple,
    PITCHES: gl.constexpr,
    KEY_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    PRECISION: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Without a final state, the last chunk has no product."""
    k, G, initial_state, h, final_state = tensors
    state, update = exchanges
    first, chain, entry, column = place
    VALUES: gl.constexpr = state.tile.shape[0]
    KEYS: gl.constexpr = state.tile.shape[1]
    dtype: gl.constexpr = k.dtype.element_ty
    ks = gl.allocate_shared_memory(dtype, [STAGES, CHUNK, KEYS], swizzled(KEYS, dtype, 8))
    totals = gl.allocate_shared_memory(gl.float32, [STAGES, KEYS], _PLAIN)
    head, chunks = chain % HEADS, gl.cdiv(first.count, CHUNK)
    s = gl.zeros([KEYS, VALUES], gl.float32, PANEL)
    if initial_state is not None:
        key, value = indices(KEYS, VALUES, memory_layout(KEYS, VALUES, dtype))
        source, inside = tile_pointers(initial_state, V, V, _state(chain, K), 0, key, column + value)
        s = as_accumulator(gl.load(source, mask=inside, other=0.0), dtype)
        publish(state, s, dtype, PRECISION)
    steps = chunks - (final_state is None)
    for c in range(-STAGES, gl.maximum(steps, 0)):
        if c >= 0:
            async_copy.wait_group(STAGES - 1)
            barrier()
            left = left_operand(slot(ks, c).permute((1, 0)), CHUNK, PRECISION)
            keep, change = decay_parts(slot(totals, c).load(_ROWS)[:, None] * LOG2_E)
            s = gl.fma(s, keep, s * change + multiply(left, update, c, dtype, s))
            publish(state, s, dtype, PRECISION)
        new, chunk = c + STAGES, _later(first, c + STAGES)
        if new < steps:
            fetch(slot(ks, new), k, PITCHES[0], K, chunk, head // (HEADS // KEY_HEADS), 0)
            fetch_gate(slot(totals, new), G, HEADS, chunk, head, CHUNK)
        async_copy.commit_group()
        if (c >= -1) & (c + 1 < chunks):
            store(h, V, V, _state((entry + c + 1) * HEADS + head, K), 0, column, s, dtype)
    if final_state is not None:
        store(final_state, V, V, _state(chain, K), 0, column, s, dtype)


@gluon.jit(do_not_specialize=VARYING)
def hopper_states(
    k: gl.tensor,
    w: gl.tensor,
    u: gl.tensor,
    G: gl.tensor,
    initial_state: gl.tensor,
    h: gl.tensor,
    v_new: gl.tensor,
    final_state: gl.tensor,
    cu_seqlens: gl.tensor,
    sequences: gl.int32,
    tokens: gl.int32,
    PITCHES: gl.constexpr,
    KEY_HEADS: gl.constexpr,
    HEADS: gl.constexpr,
    K: gl.constexpr,
    V: gl.constexpr,
    PRECISION: gl.constexpr,
    KEYS: gl.constexpr,
    VALUES: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = (V + VALUES - 1) // VALUES
    chain, column = gl.program_id(0) // PARTS, gl.program_id(0) % PARTS * VALUES
    sequence = chain // HEADS
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
    entry = first_block(cu_seqlens, sequence, start, tokens, CHUNK)
    place = Chunk(batch.to(gl.int64) * tokens + start, length), chain, entry, column
    exchanges = make_exchange(KEYS, VALUES, PRECISION), make_exchange(CHUNK, VALUES, PRECISION)
    gl.warp_specialize(
        [
            (
                _recall_role,
                ((w, u, G, initial_state, v_new), exchanges, place, PITCHES, HEADS, K, V, PRECISION, STAGES),
            ),
            (
                _write_role,
                (
                    (k, G, initial_state, h, final_state),
                    exchanges,
                    place,
                    PITCHES,
                    KEY_HEADS,
                    HEADS,
                    K,
                    V,
                    PRECISION,
                    STAGES,
                ),
            ),
        ],
        [4],
        [248],
    )
    if cu_seqlens is not None:
        zeros = gl.zeros([KEYS, VALUES], gl.float32, PANEL)
        count, before, shift = spare_entries(cu_seqlens, sequence, sequences, start, start + length, tokens)
        for spare in range(count):
            number = gl.where(spare < before, spare, spare + shift) * HEADS + chain % HEADS
            store(h, V, V, _state(number, K), 0, column, zeros, h.dtype.element_ty)


def plans(problem: States, outputs: tuple[Tensor, Tensor, Tensor | None], gpu: Gpu, tf32: bool) -> dict[int, Launch]:
    """By their value columns, the configurations that some batch size can select. They give the same bits."""
    arguments, constants = describe(problem._replace(G=problem.G.float()), outputs, gpu, tf32)
    keys, size, precision = padded(problem.k.shape[3], 64), problem.k.element_size(), constants[-1]
    widest = 64 if precision == "bf16" else 16 if precision == "split" and keys > 64 else 32  # Wider ones spill.
    launches = {}
    for columns in (8, 16, 32, 64):
        if 32 // size <= columns <= widest:
            stages = 3 if size == 2 else 4 if keys == 64 else 3 if columns < 32 else 2  # As shared memory allows.
            programs = count_programs(problem, columns)
            launches[columns] = Launch(hopper_states, programs, arguments, (*constants, keys, columns, stages), warps=4)
    return launches


def plan(problem: States, outputs: tuple[Tensor, Tensor, Tensor | None], gpu: Gpu, tf32: bool) -> list[Launch]:
    """The configuration whose waves of programs end first, if sequences are equally long.

    On an H100, fetching a chunk takes a program as long as 64 bytes of value columns do.
    """
    launches, fetching = plans(problem, outputs, gpu, tf32), 64 // problem.k.element_size()
    if problem.k.is_cuda:
        for launch in launches.values():
            launch.starter(problem.k.device)  # Compile now whatever another batch size could choose.
    best = min(launches, key=lambda columns: -(-launches[columns].programs // gpu.processors) * (fetching + columns))
    return guarded(launches[best], problem, outputs[1])
