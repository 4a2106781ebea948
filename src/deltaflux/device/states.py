"""States in memory. Kernels hold a state transposed, [V, K], whichever way it is stored."""

import triton
import triton.language as tl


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
