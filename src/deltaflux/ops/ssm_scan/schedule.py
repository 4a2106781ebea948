"""How far up a scan goes. Level l merges 2^l tokens into one step with the power M^(2^l) of M = I + delta_t A."""

from functools import lru_cache

# No level is used whose power is larger than these, and the level below it is walked in order instead. So an unstable
# mode that holds nothing cannot overflow, nor round away the others. The diagonal shows growth in any units.
LARGEST_DIAGONAL = 16.0
LARGEST_ENTRY = 2.0**60


def choose_levels(tokens: int, step: float, merge: float, square: float, bits: int = 1) -> int:
    """The number of squarings that costs least, as a multiple of `bits`.

    `step` is the cost of one step in order, `merge` that of advancing one token of every sequence inside a large
    product, and `square` that of a squaring.
    """

    def cost(depth: int) -> float:
        top = tokens >> depth * bits
        ladder = depth * (2 * ((1 << bits) - 1) * step + bits * square)
        return ladder + 2 * (tokens - top) * merge + top * (step + merge)

    return bits * min(range(max(1, -(-tokens.bit_length() // bits))), key=cost)


@lru_cache
def choose_lift(batch: int, tokens: int, inputs: int, size: int, outputs: int) -> int:
    """How many tokens to treat as one step with wider inputs and outputs. It pays where those are well under N."""

    def cost(span: int) -> float:
        """Multiply-adds a token, beyond the projections."""
        setup = span * size**2 * (inputs + outputs) + 2e7  # The constant stands for the host's work.
        return span * inputs * outputs + 2 * size**2 / span + setup / (batch * tokens) if span > 1 else size**2

    return min([span for span in (1, 4, 8, 16, 32, 64) if span <= tokens and batch], key=cost, default=1)
