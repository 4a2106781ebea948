"""The scan for any A on any device, in place and in PyTorch operations: merge neighbours, recurse, and fill in."""

from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.ssm_scan.schedule import LARGEST_DIAGONAL, LARGEST_ENTRY, choose_levels
from deltaflux.runtime.dispatch import is_transformed


class _Power(NamedTuple):
    """A float64 matrix whose columns, if there are exponents, stand for themselves times 2^exponents."""

    matrix: Tensor
    exponents: Tensor | None

    def squared(self) -> "_Power":
        matrix, exponents = self
        if exponents is None:
            return _Power(matrix @ matrix, None)
        size = (matrix.abs().log2() + exponents[:, None]).amax(0).floor().clamp(min=0)
        square = matrix @ (matrix * (exponents[:, None] - size).clamp(max=1023).exp2())
        exponents = exponents + size
        shift = square.abs().amax(0).log2().floor().maximum(-exponents).clamp(min=-1023)
        return _Power(square * (-shift).exp2(), exponents + shift)

    def scale(self, states: Tensor) -> Tensor:
        """Apply the exponents in two finite factors, so that a mode that holds nothing stays zero."""
        if self.exponents is None:
            return states
        half, largest = (self.exponents / 2).floor(), torch.finfo(states.dtype).max
        factors = torch.stack([half, self.exponents - half]).exp2().clamp(max=largest).to(states)
        return states * factors[0] * factors[1]


def fits(matrix: Tensor) -> bool:
    """Whether a power is small enough to use."""
    return bool(matrix.diagonal().abs().max() <= LARGEST_DIAGONAL and matrix.abs().max() <= LARGEST_ENTRY)


def _powers(transition: Tensor, batch: int, steps: int) -> list[_Power]:
    """The host stops before a power that is too large. Where it cannot look, powers get a wider range instead."""
    size, on_host = len(transition), transition.device.type == "cpu"
    if on_host:  # Microseconds on two cores, and below on an H100.
        levels = choose_levels(steps, 20 + size**2 / 5e3, batch * size**2 / 5e4, 30 + size**3 / 2.5e4)
    else:
        levels = choose_levels(steps, 100, batch * size**2 / 2e7, 200 + size**3 / 2e7)
    powers = [_Power(transition, None if on_host and not is_transformed() else transition.new_zeros(size))]
    for _ in range(levels):
        square = powers[-1].squared()
        if square.exponents is None and not fits(square.matrix):
            break
        powers.append(square)
    return powers


def transition(A: Tensor, delta_t: float | Tensor) -> Tensor:
    """M = I + delta_t A in float64. MPS has no such dtype, so its matrix goes to the CPU."""
    device = "cpu" if A.device.type == "mps" else A.device
    step = delta_t.to(device).double() if isinstance(delta_t, Tensor) else delta_t
    return torch.eye(len(A), dtype=torch.float64, device=device) + step * A.to(device).double()


def scan_(z: Tensor, transition: Tensor, reverse: bool) -> Tensor:
    """z[:, t] += M z[:, t - 1] for t from 1 on. In reverse, t runs down and takes from t + 1."""
    (batch, rows, size), back = z.shape, 1 if reverse else -1
    if rows < 2 or z.numel() == 0:
        return z
    *ladder, top = _powers(transition, batch, rows - 1)

    def sweep(level: int, first: int) -> None:
        """Step over 2^level rows, into every second such place from the `first` on."""
        jump, power = 2**level, ladder[level]
        count = ((rows - 1) // jump - first) // 2 + 1
        start = rows - 1 - (first + 2 * count - 2) * jump if reverse else first * jump
        target, source = (z[:, row :: 2 * jump][:, :count] for row in (start, start + back * jump))
        weights = power.matrix.to(z).mT
        if power.exponents is None and count >= size:  # Long enough for a product per sequence, which copies nothing.
            target.baddbmm_(source, weights.expand(batch, -1, -1))
        else:
            target += (power.scale(source).reshape(-1, size) @ weights).view_as(target)

    with torch.autocast(z.device.type, enabled=False):
        for level in range(len(ladder)):
            sweep(level, 2)
        # Many steps may follow, so ones are taken out of the diagonal: rounding it would change a slow decay.
        ones = (top.matrix.diagonal() > 0.5).double()
        keep, rest, jump = ones.to(z), (top.matrix - ones.diag_embed()).to(z).mT, 2 ** len(ladder)
        for row in range(rows - 1 - jump, -1, -jump) if reverse else range(jump, rows, jump):
            source = top.scale(z[:, row + back * jump])
            z[:, row] = torch.addcmul(torch.addmm(z[:, row], source, rest), source, keep)
        for level in reversed(range(len(ladder))):
            sweep(level, 1)
    return z
