"""States in memory. Kernels hold a state transposed, [V, K], whichever way it is stored."""

import triton
import triton.language as tl

from deltaflux.device.products import product
from deltaflux.device.rows import Head, dense_head, load_tile


@triton.jit
def state_pointers(
    states: tl.tensor,
    chain: tl.tensor,
    value: tl.tensor,
    key: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    V_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to, and the mask of, a [value, key] tile of dense states. A chain is one head of one sequence."""
    value, key = value[:, None], key[None, :]
    offset = value * K + key if V_FIRST else key * V + value
    return states + chain.to(tl.int64) * (K * V) + offset, (value < V) & (key < K)


@triton.jit
def saved_slot(
    edges: tl.tensor, sequence: tl.tensor, span: tl.tuple, tokens: tl.tensor, boundary: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Where a scan saves its state on reaching the token `boundary` of a sequence, or -1 if it saves none.

    Inner boundaries are BLOCK tokens apart, so their place in the batch numbers them. The first `edges` slots are for
    the states that the scans start from; when those are zero, there are no such slots.
    """
    batch, start, length = span
    inner = edges + ((batch.to(tl.int64) * tokens + start + boundary) // BLOCK).to(tl.int32)
    return tl.where((boundary > 0) & (boundary < length), inner, tl.where(edges > 0, sequence, -1))


@triton.jit
def saved_state(
    states: tl.tensor, slot: tl.tensor, heads: tl.tensor, head: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> Head:
    """One of the [slots, V, HV, K] saved states, with a row for each value column. Slot -1 has no rows."""
    return dense_head(states, (V, heads), (slot, 0, tl.where(slot < 0, 0, V)), head, K)


@triton.jit
def mapped_rows(
    before: Head,
    matrix: Head,
    added: Head,
    row: tl.tensor,
    key: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """Some rows of S M + N, with M read as it is or transposed. All three are float32, with rows of K columns."""
    state = load_tile(added, row, key, K)
    for first in range(0, K, DEPTH):
        inner = tl.arange(0, DEPTH) + first
        block = load_tile(matrix, key, inner, K, True) if TRANSPOSED else load_tile(matrix, inner, key, K)
        # A plain sum would join the product, which truncates.
        state = tl.fma(product(load_tile(before, row, inner, K), block, PRECISION), 1.0, state)
    return state


@triton.jit
def bfloat16_parts(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two that add up to x within 2^-17 of its size."""
    high = x.to(tl.bfloat16)
    return high, (x - high.to(tl.float32)).to(tl.bfloat16)
