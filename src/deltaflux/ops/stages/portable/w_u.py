"""`chunk_w_u`. A program takes one chunk of one value head. The gates scale A_inv, so k and v are never rounded."""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.products import weighted_sum
from deltaflux.ops.stages.kernel_arguments import VARYING, choose_precision, guarded, packing, padded, rows
from deltaflux.ops.stages.portable.tiles import CHUNK, exp, load_gate, load_tile, locate_chunk, tile_pointers
from deltaflux.ops.stages.problems import WU
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import count_blocks


@triton.jit
def _mix(
    weights: tl.tensor,
    x: tl.tensor,
    PITCH: tl.constexpr,
    source_head: tl.tensor,
    target: tl.tensor,
    head: tl.tensor,
    chunk: tl.tuple,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """target = weights x, COLUMNS columns at a time."""
    row = tl.arange(0, CHUNK)[:, None]
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)[None, :]
        mixed = weighted_sum(weights, load_tile(x, PITCH, WIDTH, chunk, source_head, row, column), PRECISION)
        pointers, inside = tile_pointers(target, HEADS * WIDTH, WIDTH, chunk, head, row, column)
        tl.store(pointers, mixed, mask=inside)


@triton.jit(do_not_specialize=VARYING)
def triton_w_u(
    k: tl.tensor,
    v: tl.tensor,
    A_inv: tl.tensor,
    beta: tl.tensor,
    G: tl.tensor,
    w: tl.tensor,
    u: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    PITCHES: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    chunk = locate_chunk(cu_seqlens, tl.program_id(0) // HEADS, sequences, tokens, CHUNK)
    if chunk.count > 0:
        head, row, column = tl.program_id(0) % HEADS, tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        gate, strength = load_gate(G, HEADS, chunk, head), load_gate(beta, HEADS, chunk, head)
        pointers, inside = tile_pointers(A_inv, PITCHES[2], CHUNK, chunk, head, row, column)
        inverse = tl.load(pointers, mask=inside & (column < (row // 8 + 1) * 8), other=0.0)  # In whole vectors.
        weights = tl.where(column <= row, inverse.to(tl.float32), 0.0) * strength[None, :]
        _mix(weights, v, PITCHES[1], head, u, head, chunk, HEADS, V, VALUES, PRECISION)
        weights *= exp(gate)[None, :]
        _mix(weights, k, PITCHES[0], head // (HEADS // KEY_HEADS), w, head, chunk, HEADS, K, KEYS, PRECISION)


def plan(problem: WU, outputs: tuple[Tensor, Tensor], gpu: Gpu, tf32: bool) -> list[Launch]:
    (k, v, inverse), pitches = zip(*map(rows, (problem.k, problem.v, problem.A_inv)), strict=True)
    (batch, tokens, key_heads, keys), (heads, values) = k.shape, v.shape[2:]
    blocks = [min(padded(x.shape[3]), 256 // x.element_size()) for x in (k, v)]
    launch = Launch(
        triton_w_u,
        programs=count_blocks(problem.cu_seqlens, batch, tokens, CHUNK.value) * heads,
        arguments=(k, v, inverse, problem.beta.contiguous(), problem.G.contiguous(), *outputs, *packing(problem)),
        constants=(pitches, key_heads, heads, keys, values, *blocks, choose_precision(gpu, tf32, k, v)),
        warps=4,
    )
    return guarded(launch, problem, *outputs)
