"""`chunk_kkt`. A program takes one chunk of one value head."""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.products import product
from deltaflux.device.rows import load_tile, store_tile
from deltaflux.ops.stages.kernel_arguments import VARYING, choose_precision, guarded, packing, padded, rows
from deltaflux.ops.stages.portable.tiles import CHUNK, chunk_head, exp, load_gate, locate_chunk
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
) -> None:
    chunk = locate_chunk(cu_seqlens, tl.program_id(0) // HEADS, sequences, tokens, CHUNK)
    if chunk.count > 0:
        head, token = tl.program_id(0) % HEADS, tl.arange(0, CHUNK)
        gate, strength = load_gate(G, HEADS, chunk, head), load_gate(beta, HEADS, chunk, head)
        key_head, gram = head // (HEADS // KEY_HEADS), tl.zeros([CHUNK, CHUNK], tl.float32)
        for first in range(0, K, KEYS):
            keys = load_tile(chunk_head(k, PITCH, K, chunk, key_head), token, first + tl.arange(0, KEYS), K)
            gram += product(keys, tl.trans(keys), PRECISION)
        square = gram * exp(gate[:, None] - gate[None, :]) * strength[:, None]
        lower = tl.where(token[:, None] > token[None, :], square, 0.0)
        store_tile(chunk_head(A, HEADS * CHUNK, CHUNK, chunk, head), token, token, lower, CHUNK)


def plan(problem: Kkt, outputs: tuple[Tensor], gpu: Gpu, tf32: bool) -> list[Launch]:
    (k, pitch), (batch, tokens, key_heads, keys), heads = rows(problem.k), problem.k.shape, problem.G.shape[2]
    block = min(padded(keys), 128 // k.element_size())
    launch = Launch(
        triton_kkt,
        programs=count_blocks(problem.cu_seqlens, batch, tokens, CHUNK.value) * heads,
        arguments=(k, problem.beta.contiguous(), problem.G.contiguous(), *outputs, *packing(problem)),
        constants=(pitch, key_heads, heads, keys, block, choose_precision(gpu, tf32, k)),
        warps=2,
        stages=3,
    )
    return guarded(launch, problem, *outputs)
