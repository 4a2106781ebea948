"""The definition of the scan, token by token in float64. Autograd gives its gradients."""

import torch
from torch import Tensor


def ssm_scan(
    u: Tensor, A: Tensor, B: Tensor, C: Tensor, delta_t: float | Tensor = 0.1, *, initial_state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """h_t = h_{t-1} + delta_t (A h_{t-1} + B u_t) and y_t = C h_t. Returns y and the last h."""
    u, A, B, C = (x.double() for x in (u, A, B, C))
    dt = delta_t.double().reshape(()) if isinstance(delta_t, Tensor) else delta_t
    states = [u.new_zeros(len(u), len(A)) if initial_state is None else initial_state.double()]
    for x in (u @ B.mT).unbind(1):
        states.append(states[-1] + dt * (states[-1] @ A.mT + x))
    return torch.stack(states, 1)[:, 1:] @ C.mT, states[-1]
