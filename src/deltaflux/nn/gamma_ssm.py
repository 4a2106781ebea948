"""The SSM-Gamma layer."""

import math

import torch
from torch import Tensor, nn

from deltaflux.ops.ssm_scan.api import ssm_scan


class GammaSSM(nn.Module):
    """h_t = h_{t-1} + delta_t (A h_{t-1} + B u_t) and y_t = C h_t, with a tridiagonal A. All three matrices learn.

    A starts as a gamma memory: each state leaks into the next, which is stable for any time step.

    Args:
        input_size, state_size, output_size: D, N and P. P defaults to D.
        delta_t: the time step.
        learn_delta_t: whether the time step learns too, as the parameter `log_delta_t`.
    """

    def __init__(
        self,
        input_size: int,
        state_size: int,
        output_size: int | None = None,
        delta_t: float = 0.1,
        *,
        learn_delta_t: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        output_size = input_size if output_size is None else output_size
        given = {"input_size": input_size, "state_size": state_size, "output_size": output_size, "delta_t": delta_t}
        for name, value in given.items():
            if not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value}")

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.delta_t = delta_t
        self.lower, self.diagonal, self.upper = map(parameter, (state_size - 1, state_size, state_size - 1))
        self.B, self.C = parameter(state_size, input_size), parameter(output_size, state_size)
        self.log_delta_t = parameter() if learn_delta_t else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        rate = min(1.0, 0.5 / self.delta_t)  # A step then averages a state with the one before it.
        for band, value in ((self.lower, rate), (self.diagonal, -rate), (self.upper, 0.0)):
            nn.init.constant_(band, value)
        for projection in (self.B, self.C):
            nn.init.normal_(projection, std=projection.shape[1] ** -0.5)
        if self.log_delta_t is not None:
            nn.init.constant_(self.log_delta_t, math.log(self.delta_t))

    @property
    def A(self) -> Tensor:
        """[N, N], made from the three bands."""
        A = self.diagonal.diag_embed()
        A.diagonal(-1).copy_(self.lower)
        A.diagonal(1).copy_(self.upper)
        return A

    def forward(self, u: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From u [batch, T, D] to y [batch, T, P] and the state [batch, N]. Pass that back to continue."""
        delta_t = self.delta_t if self.log_delta_t is None else self.log_delta_t.exp()
        return ssm_scan(u, self.A, self.B, self.C, delta_t, initial_state=state)

    def extra_repr(self) -> str:
        return f"{self.B.shape[1]}, {len(self.B)}, {len(self.C)}, delta_t={self.delta_t}"
