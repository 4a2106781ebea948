"""`chunk_fwd_h`. A program carries some value columns of one head's state through one sequence.

As in the fused kernel, the state is transposed and held in blocks of KEYS columns.
"""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import LOG2_E, decay_parts
from deltaflux.device.products import product
from deltaflux.device.rows import load_tile, store_tile
from deltaflux.device.sequences import first_block, sequence_bounds
from deltaflux.device.states import state_pointers
from deltaflux.ops.stages.kernel_arguments import VARYING, choose_precision, guarded, packing, padded, rows
from deltaflux.ops.stages.portable.tiles import CHUNK, Chunk, chunk_head, exp, gate_pointers, load_gate, spare_entries
from deltaflux.ops.stages.problems import States, count_sequences
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.operation import Fields


@triton.jit
def _store(
    states: tl.tensor, number: tl.tensor, state: tl.tuple, value: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> None:
    KEYS: tl.constexpr = state[0].shape[1]
    for i in tl.static_range(len(state)):
        target, inside = state_pointers(states, number, value, tl.arange(0, KEYS) + i * KEYS, K, V, False)
        tl.store(target, state[i], mask=inside)


@triton.jit(do_not_specialize=VARYING)
def triton_chunk_states(
    k: tl.tensor,
    w: tl.tensor,
    u: tl.tensor,
    G: tl.tensor,
    initial_state: tl.tensor,
    h: tl.tensor,
    v_new: tl.tensor,
    final_state: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    PITCHES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (V + VALUES - 1) // VALUES
    chain, value = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS * VALUES + tl.arange(0, VALUES)
    sequence, head, key, token = chain // HEADS, chain % HEADS, tl.arange(0, KEYS), tl.arange(0, CHUNK)
    batch, start, length = sequence_bounds(cu_seqlens, sequence, tokens)
    entry = first_block(cu_seqlens, sequence, start, tokens, CHUNK)

    state, zeros = (), ()
    for i in tl.static_range((K + KEYS - 1) // KEYS):
        block = tl.zeros([VALUES, KEYS], tl.float32)
        zeros += (block,)
        if initial_state is not None:
            source, inside = state_pointers(initial_state, chain, value, key + i * KEYS, K, V, False)
            block = tl.load(source, mask=inside, other=0.0).to(tl.float32)
        state += (block,)
    for c in tl.range(0, tl.cdiv(length, CHUNK), num_stages=STAGES):
        chunk = Chunk(batch.to(tl.int64) * tokens + start + c * CHUNK, length - c * CHUNK)
        _store(h, (entry + c) * HEADS + head, state, value, K, V)
        v = load_tile(chunk_head(u, PITCHES[2], V, chunk, head), token, value, V, True).to(tl.float32)
        for i in tl.static_range(len(state)):
            recall = load_tile(chunk_head(w, PITCHES[1], K, chunk, head), token, key + i * KEYS, K, True)
            v -= product(state[i], recall, PRECISION)
        store_tile(chunk_head(v_new, HEADS * V, V, chunk, head), token, value, v, V, True)

        total = tl.load(gate_pointers(G, HEADS, chunk, head, CHUNK - 1)).to(tl.float32)
        v *= exp(total - load_gate(G, HEADS, chunk, head))[None, :]
        keep, change = decay_parts(total * LOG2_E)
        next_state, key_head = (), chunk_head(k, PITCHES[0], K, chunk, head // (HEADS // KEY_HEADS))
        for i in tl.static_range(len(state)):
            keys = load_tile(key_head, token, key + i * KEYS, K)
            next_state += (tl.fma(state[i], keep, state[i] * change + product(v, keys, PRECISION)),)
        state = next_state
    if final_state is not None:
        _store(final_state, chain, state, value, K, V)
    if cu_seqlens is not None:
        count, before, shift = spare_entries(cu_seqlens, sequence, sequences, start, start + length, tokens)
        for spare in range(count):
            _store(h, tl.where(spare < before, spare, spare + shift) * HEADS + head, zeros, value, K, V)


def describe(
    problem: States, outputs: tuple[Tensor, Tensor, Tensor | None], gpu: Gpu, tf32: bool
) -> tuple[Fields, Fields]:
    """The arguments, and the first constants, of this kernel and of Hopper's."""
    (k, w, u), pitches = zip(*map(rows, problem[:3]), strict=True)
    initial = None if problem.initial_state is None else problem.initial_state.contiguous()
    arguments = (k, w, u, problem.G.contiguous(), initial, *outputs, *packing(problem))
    precision = choose_precision(gpu, tf32, k, w, u)
    if precision == "bf16" and k.shape[3] < 32:  # A chunk overwrites so small a state many times, and its terms cancel.
        precision = "ieee" if gpu.amd else "tf32"
    return arguments, (pitches, k.shape[2], u.shape[2], k.shape[3], u.shape[3], precision)


def count_programs(problem: States, columns: int) -> int:
    _, _, heads, values = problem.u.shape
    return count_sequences(problem.u, problem.cu_seqlens) * heads * -(-values // columns)


def plan(problem: States, outputs: tuple[Tensor, Tensor, Tensor | None], gpu: Gpu, tf32: bool) -> list[Launch]:
    arguments, constants = describe(problem, outputs, gpu, tf32)
    keys = padded(problem.k.shape[3])
    # Loads run ahead by as many chunks as fit 64 KiB of shared memory.
    ahead = 0 if gpu.amd else min(2, 2**16 // (CHUNK.value * keys * sum(x.element_size() for x in problem[:2])))
    columns = 32 if constants[-1] == "bf16" else 16
    launch = Launch(
        triton_chunk_states,
        programs=count_programs(problem, columns),
        arguments=arguments,
        constants=(*constants, min(keys, 64), columns, 1 + ahead),
        warps=4,
        stages=1 + ahead,
    )
    return guarded(launch, problem, outputs[1])
