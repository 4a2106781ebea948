"""The forward and backward passes: PyTorch's products over all tokens, around a scan that works in place.

Every product writes to a given tensor, so autocast leaves it in float32.
"""

import torch
from torch import Tensor

from deltaflux.ops.ssm_scan import tree
from deltaflux.ops.ssm_scan.cpu import banded
from deltaflux.ops.ssm_scan.problem import Problem
from deltaflux.runtime.cpu.kernel import use_huge_pages


def _product(x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
    """scale x @ y, over the last dimension of x."""
    out = x.new_empty(*x.shape[:-1], y.shape[1])
    use_huge_pages(out)
    out.flatten(0, -2).addmm_(x.flatten(0, -2), y, beta=0, alpha=scale)
    return out


def _scan_(z: Tensor, A: Tensor, dt: float, reverse: bool) -> None:
    if z.shape[1] == 1:
        return
    if (offsets := banded.few_diagonals(A)) is None:
        tree.scan_(z, tree.transition(A, dt), reverse)
    else:
        banded.scan_(z, A, offsets, dt, reverse)


def forward(problem: Problem) -> tuple[Tensor, Tensor, Tensor]:
    """y, the last state and all states."""
    (u, A, B, C), dt = map(Tensor.float, problem[:4]), float(problem.time_step)
    states = _product(u, B.mT, dt)
    if problem.initial_state is not None:
        state = problem.initial_state.float()
        states[:, 0].addmm_(state, A.mT, alpha=dt).add_(state)
    _scan_(states, A, dt, reverse=False)
    y = _product(states, C.mT).to(problem.u.dtype)
    return y, states[:, -1].clone(memory_format=torch.contiguous_format), states


def backward(problem: Problem, states: Tensor, dy: Tensor, dh: Tensor | None) -> list[Tensor]:
    """The gradients of the problem's tensors."""
    (u, A, B, C, dy), dt = map(Tensor.float, (*problem[:4], dy.contiguous())), float(problem.time_step)
    adjoints = _product(dy, C)
    if dh is not None:
        adjoints[:, -1] += dh
    _scan_(adjoints, A.mT, dt, reverse=True)
    rows, h, first = adjoints.flatten(0, 1), states.flatten(0, 1), adjoints[:, 0].clone()
    du, outer_B, dC = _product(adjoints, B, dt), _product(rows.mT, u.flatten(0, 1)), _product(dy.flatten(0, 1).mT, h)
    adjoints[:, 0] = 0  # Each other row follows the state of the row before it.
    outer_A, dstate, dstep = _product(rows[1:].mT, h[:-1]), None, None
    if problem.initial_state is not None:
        outer_A.addmm_(first.mT, problem.initial_state.float())
        dstate = _product(first, A, dt).add_(first)
    if problem.step is not None:
        dstep = ((outer_A * A).sum() + (outer_B * B).sum()).view(problem.step.shape)
    gradients = du, outer_A.mul_(dt), outer_B.mul_(dt), dC, dstep, dstate
    return [
        x.to(like.dtype) for x, like in zip(gradients, problem[:6], strict=True) if x is not None and like is not None
    ]
