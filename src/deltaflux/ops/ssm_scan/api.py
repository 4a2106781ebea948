"""The public function of the state-space scan."""

from numbers import Real

from torch import Tensor

from deltaflux.ops.ssm_scan.backends import OPERATION
from deltaflux.runtime.operation import register

_call = register(OPERATION)


def ssm_scan(
    u: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    delta_t: float | Tensor = 0.1,
    *,
    initial_state: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """h_t = h_{t-1} + delta_t (A h_{t-1} + B u_t) and y_t = C h_t, parallel in time and with gradients.

    Args:
        u: [batch, T, D].
        A, B, C: [N, N], [N, D] and [P, N], in u's dtype or, if that has 16 bits, in float32. A banded A is faster.
        delta_t: a number, or a tensor of one element, which then has a gradient.
        initial_state: [batch, N], or None for zeros. Pass the last call's state to continue its sequences.
        backend: "triton", "cpu" or "torch" to use that one or raise with its reason. None picks the fastest.

    Returns:
        y, [batch, T, P] in u's dtype, and the last state, [batch, N] in float32 or, for float64 inputs, float64.
    """
    step = None
    if isinstance(delta_t, Tensor):
        step, delta_t = delta_t, 0.0
    elif not isinstance(delta_t, (float, Real)):
        raise TypeError(f"delta_t must be a number or a tensor, got {type(delta_t).__name__}")
    return _call((u, A, B, C, step, initial_state), (float(delta_t), backend))  # type: ignore[no-any-return]
