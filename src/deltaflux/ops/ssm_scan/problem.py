"""A call of the scan, and its validation."""

from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.ssm_scan.schedule import choose_lift
from deltaflux.runtime.checks import FLOATS, check_rank, check_shape, check_tensor
from deltaflux.runtime.dispatch import check_backend, is_transformed


class Problem(NamedTuple):
    """The public arguments. A time step that came as a tensor is `step`, and `delta_t` is then unused."""

    u: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    step: Tensor | None
    initial_state: Tensor | None
    delta_t: float
    backend: str | None

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.float64 if self.u.dtype == torch.float64 else torch.float32

    @property
    def time_step(self) -> float | Tensor:
        return self.delta_t if self.step is None else self.step.reshape(())

    @property
    def lift(self) -> int:
        """The tokens that the `torch` back end takes as one step. More than one needs the host to check the result."""
        on_host = self.u.device.type == "cpu" and not is_transformed()
        return choose_lift(self.u.shape[0], self.u.shape[1], self.u.shape[2], *self.C.shape[::-1]) if on_host else 1

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        (batch, tokens, _), (outputs, size) = self.u.shape, self.C.shape
        return self.u.new_empty(batch, tokens, outputs), self.u.new_empty(batch, size, dtype=self.state_dtype)

    def new_states(self) -> Tensor:
        """Every token's state. The `triton` back end puts the initial one first, and pads them to whole tiles."""
        (batch, tokens, _), size = self.u.shape, self.A.shape[0]
        if self.u.device.type != "cpu" or self.backend == "triton":
            tokens, size = tokens + 1, padded(size)
        return self.u.new_empty(batch, tokens, size, dtype=torch.float32)


def padded(width: int) -> int:
    return 32 if width <= 32 else -(-width // 64) * 64


def check(problem: Problem) -> Problem:
    check_backend(problem.backend)
    u = check_tensor("u", problem.u, FLOATS)
    check_rank("u", u, "[batch, T, D]", 3)
    dtypes = (u.dtype,) if u.dtype == problem.state_dtype else (u.dtype, problem.state_dtype)
    A, B, C = (check_tensor(name, x, dtypes, u.device) for name, x in zip("ABC", problem[1:4], strict=True))
    check_rank("A", A, "[N, N]", 2)
    check_rank("C", C, "[P, N]", 2)
    size = A.shape[0]
    check_shape("A", A, "[N, N]", (size, size))
    check_shape("B", B, "[N, D]", (size, u.shape[2]))
    check_shape("C", C, "[P, N]", (C.shape[0], size))
    if problem.initial_state is not None:
        state = check_tensor("initial_state", problem.initial_state, dtypes, u.device)
        check_shape("initial_state", state, "[batch, N]", (u.shape[0], size))
    if problem.step is not None and check_tensor("delta_t", problem.step, FLOATS, u.device).numel() != 1:
        raise ValueError(f"delta_t must be a number or a tensor of one element, got shape {list(problem.step.shape)}")
    return problem
