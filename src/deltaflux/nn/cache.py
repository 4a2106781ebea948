"""What a Gated DeltaNet layer remembers between calls."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class GatedDeltaNetCache:
    """The states of N sequences in one layer, from `GatedDeltaNet.new_cache`. Its size does not grow.

    A call without gradients updates the tensors in place, so it can be captured in a CUDA graph. A call with gradients
    replaces them, and later gradients flow back through them until `detach`.
    """

    state: Tensor  # [N, HV, V, K]
    conv_states: tuple[Tensor, ...]  # The last inputs of the convolutions of q, k and v, each [N, D, W - 1].

    def detach(self) -> None:
        """Keep the states, and let no gradient flow into earlier calls."""
        self.state, self.conv_states = self.state.detach(), tuple(x.detach() for x in self.conv_states)

    def reset(self, sequences: Tensor | slice | int = slice(None)) -> None:
        """Start these sequences afresh, in place. By default, all."""
        for x in (self.state, *self.conv_states):
            x[sequences] = 0

    def select(self, sequences: Tensor) -> "GatedDeltaNetCache":
        """A new cache with copies of these sequences, which may repeat: the step of a beam search."""
        state, *conv_states = (x.index_select(0, sequences) for x in (self.state, *self.conv_states))
        return GatedDeltaNetCache(state, tuple(conv_states))
