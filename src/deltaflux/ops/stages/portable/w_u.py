"""`chunk_w_u`. A program takes one chunk of one value head, or a share of its columns, and loads it all at once.

The gates scale A_inv, so k and v are never rounded.
"""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.products import weighted_sum
from deltaflux.device.rows import Head, load_tile, store_tile
from deltaflux.ops.stages.kernel_arguments import VARYING, choose_precision, guarded, packing, padded, rows
from deltaflux.ops.stages.portable.tiles import CHUNK, chunk_head, exp, load_gate, locate_chunk, tile_pointers
from deltaflux.ops.stages.problems import WU
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import count_blocks

_ROW_BYTES = 640
"""How much of each row of k and v a program holds."""


@triton.jit
def _load_blocks(x: Head, WIDTH: tl.constexpr, part: tl.tensor, PARTS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A program's share of the columns, as blocks that each have their column numbers and their tile."""
    blocks = ()
    for first in tl.static_range(0, WIDTH, PARTS * COLUMNS):
        column = part * COLUMNS + tl.arange(0, COLUMNS) + first
        blocks += ((column, load_tile(x, tl.arange(0, CHUNK), column, WIDTH)),)
    return blocks


@triton.jit
def _mix(target: Head, WIDTH: tl.constexpr, weights: tl.tensor, blocks: tl.tuple, PRECISION: tl.constexpr) -> None:
    for i in tl.static_range(len(blocks)):
        store_tile(target, tl.arange(0, CHUNK), blocks[i][0], weighted_sum(weights, blocks[i][1], PRECISION), WIDTH)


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
    PARTS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    number, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    chunk = locate_chunk(cu_seqlens, number // HEADS, sequences, tokens, CHUNK)
    if chunk.count > 0:
        head, row, column = number % HEADS, tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        gate, strength = load_gate(G, HEADS, chunk, head), load_gate(beta, HEADS, chunk, head)
        pointers, inside = tile_pointers(A_inv, PITCHES[2], CHUNK, chunk, head, row, column)
        inverse = tl.load(pointers, mask=inside & (column < (row // 8 + 1) * 8), other=0.0)  # In whole vectors.
        values = _load_blocks(chunk_head(v, PITCHES[1], V, chunk, head), V, part, PARTS, VALUES)
        keys = _load_blocks(chunk_head(k, PITCHES[0], K, chunk, head // (HEADS // KEY_HEADS)), K, part, PARTS, KEYS)
        weights = tl.where(column <= row, inverse.to(tl.float32), 0.0) * strength[None, :]
        _mix(chunk_head(u, HEADS * V, V, chunk, head), V, weights, values, PRECISION)
        _mix(chunk_head(w, HEADS * K, K, chunk, head), K, weights * exp(gate)[None, :], keys, PRECISION)


def plan(problem: WU, outputs: tuple[Tensor, Tensor], gpu: Gpu, tf32: bool) -> list[Launch]:
    (k, v, inverse), pitches = zip(*map(rows, (problem.k, problem.v, problem.A_inv)), strict=True)
    (batch, tokens, key_heads, keys), (heads, values) = k.shape, v.shape[2:]
    size = max(k.element_size(), v.element_size())
    blocks, parts = (
        [min(padded(width), 128 // size) for width in (keys, values)],
        -(-(keys + values) * size // _ROW_BYTES),
    )
    launch = Launch(
        triton_w_u,
        programs=count_blocks(problem.cu_seqlens, batch, tokens, CHUNK.value) * heads * parts,
        arguments=(k, v, inverse, problem.beta.contiguous(), problem.G.contiguous(), *outputs, *packing(problem)),
        constants=(pitches, key_heads, heads, keys, values, *blocks, parts, choose_precision(gpu, tf32, k, v)),
        warps=4,
    )
    return guarded(launch, problem, *outputs)
