"""`chunk_kkt`. A program multiplies one chunk of one key head once, for all of its value heads."""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.products import product
from deltaflux.ops.stages.kernel_arguments import VARYING, choose_precision, guarded, packing, padded, rows
from deltaflux.ops.stages.portable.tiles import CHUNK, exp, load_gate, load_tile, locate_chunk, tile_pointers
from deltaflux.ops.stages.problems import Kkt
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from deltaflux.runtime.sequences import count_blocks


@triton.jit(do_not_specialize=VARYING)
def triton_kkt(
    k: tl.tensor,
    beta: tl.tensor,
    G: tl.tensor,
    A: tl.tensor,
    cu_seqlens: tl.tensor,
    sequences: tl.int32,
    tokens: tl.int32,
    PITCH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    KEYS: tl.constexpr,
    PRECISION: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """SHARE value heads of one key head make a program."""
    PARTS: tl.constexpr = HEADS // SHARE
    chunk = locate_chunk(cu_seqlens, tl.program_id(0) // PARTS, sequences, tokens, CHUNK)
    if chunk.count > 0:
        head, row, column = tl.program_id(0) % PARTS * SHARE, tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
        gates = ()
        for i in tl.static_range(SHARE):
            gates += ((load_gate(G, HEADS, chunk, head + i), load_gate(beta, HEADS, chunk, head + i)),)
        gram = tl.zeros([CHUNK, CHUNK], tl.float32)
        for first in range(0, K, KEYS):
            keys = load_tile(k, PITCH, K, chunk, head // (HEADS // KEY_HEADS), row, first + tl.arange(0, KEYS)[None, :])
            gram += product(keys, tl.trans(keys), PRECISION)
        for i in tl.static_range(SHARE):
            lower = tl.where(
                row > column, gram * exp(gates[i][0][:, None] - gates[i][0][None, :]) * gates[i][1][:, None], 0.0
            )
            pointers, inside = tile_pointers(A, HEADS * CHUNK, CHUNK, chunk, head + i, row, column)
            tl.store(pointers, lower, mask=inside)


def plan(problem: Kkt, outputs: tuple[Tensor], gpu: Gpu, tf32: bool) -> list[Launch]:
    (k, pitch), (batch, tokens, key_heads, keys), heads = rows(problem.k), problem.k.shape, problem.G.shape[2]
    block, share, warps, stages = (min(padded(keys), 128 // k.element_size()), 1, 2, 3)
    launch = Launch(
        triton_kkt,
        programs=count_blocks(problem.cu_seqlens, batch, tokens, CHUNK.value) * heads // share,
        arguments=(k, problem.beta.contiguous(), problem.G.contiguous(), *outputs, *packing(problem)),
        constants=(pitch, key_heads, heads, keys, block, choose_precision(gpu, tf32, k), share),
        warps=warps,
        stages=stages,
    )
    return guarded(launch, problem, *outputs)
