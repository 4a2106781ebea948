"""`chunk_fwd_o`. A program takes some value columns of one chunk of one value head."""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.products import product, weighted_sum
from deltaflux.device.rows import Head, load_tile, store_tile
from deltaflux.ops.stages.kernel_arguments import VARYING, choose_precision, guarded, packing, padded, rows
from deltaflux.ops.stages.portable.tiles import CHUNK, chunk_head, exp, load_gate, locate_chunk
from deltaflux.ops.stages.problems import Output
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch, dense_and_aligned


@triton.jit(do_not_specialize=(*VARYING, "scale"))
def triton_output(
    q: tl.tensor,
    k: tl.tensor,
    v_new: tl.tensor,
    h: tl.tensor,
    G: tl.tensor,
    o: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    scale: tl.float32,
    PITCHES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (V + VALUES - 1) // VALUES
    state, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    chunk = locate_chunk(cu_seqlens, state // HEADS, sequences, tokens, CHUNK)
    if chunk.count > 0:
        head, token = state % HEADS, tl.arange(0, CHUNK)
        key_head, value = head // (HEADS // KEY_HEADS), part * VALUES + tl.arange(0, VALUES)
        gate = load_gate(G, HEADS, chunk, head)
        h += state.to(tl.int64) * (K * V)
        scores, read = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, VALUES], tl.float32)
        for first in range(0, K, KEYS):
            key = first + tl.arange(0, KEYS)
            queries = load_tile(chunk_head(q, PITCHES[0], K, chunk, key_head), token, key, K)
            keys = load_tile(chunk_head(k, PITCHES[1], K, chunk, key_head), token, key, K, True)
            states = load_tile(Head(h, V, K), key, value, V)
            scores += product(queries, keys, PRECISION)
            read += product(queries, states, PRECISION)
        values = load_tile(chunk_head(v_new, PITCHES[2], V, chunk, head), token, value, V)
        scores = tl.where(token[:, None] >= token[None, :], scores * exp(gate[:, None] - gate[None, :]), 0.0)
        output = read * exp(gate)[:, None] + weighted_sum(scores, values, PRECISION)
        store_tile(chunk_head(o, HEADS * V, V, chunk, head), token, value, output * scale, V)


def plan(problem: Output, outputs: tuple[Tensor], gpu: Gpu, tf32: bool) -> list[Launch]:
    (q, k, v), pitches = zip(*map(rows, problem[:3]), strict=True)
    (key_heads, keys), (heads, values), h = k.shape[2:], v.shape[2:], problem.h
    size = max(x.element_size() for x in (q, k, v, h))
    key_block, value_block = min(padded(keys), 128 // size), min(padded(values), 256 // size)
    launch = Launch(
        triton_output,
        programs=h.shape[:3].numel() * -(-values // value_block),
        arguments=(
            *(q, k, v, dense_and_aligned(h), problem.G.contiguous(), *outputs),
            *(*packing(problem), float(problem.query_scale)),
        ),
        constants=(
            *(pitches, key_heads, heads, keys, values, key_block, value_block),
            choose_precision(gpu, tf32, q, k, v, h),
        ),
        warps=4,
        stages=2,
    )
    return guarded(launch, problem, *outputs)
