"""The public function of the gated norm."""

from torch import Tensor

from deltaflux.ops.gated_rms_norm.backends import OPERATION
from deltaflux.runtime.operation import register

_call = register(OPERATION)


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    activation: str = "silu",
    backend: str | None = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight * activation(gate) along the last dimension, with gradients.

    Args:
        x, gate: [..., V], with any strides. Each may have its own dtype.
        weight: [V], or None for ones.
        activation: "silu", which is also called "swish", or "sigmoid".
        backend: "triton", "cpu" or "torch" to use that one or raise with its reason. None picks the fastest.

    Returns:
        A contiguous tensor, shaped and typed like x. It is computed in float32 and rounded once.
    """
    return _call((x, gate, weight), (eps, activation, backend))[0]  # type: ignore[no-any-return]
