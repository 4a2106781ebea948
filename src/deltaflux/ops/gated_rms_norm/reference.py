"""The gated norm in float64."""

from torch import Tensor


def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, activation: str = "silu"
) -> Tensor:
    """The function that `deltaflux.gated_rms_norm` computes, with the same arguments and a float64 result."""
    x, gate = x.double(), gate.double()
    y = x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (1 if weight is None else weight.double())
    return y * gate.sigmoid() * (1 if activation == "sigmoid" else gate)
