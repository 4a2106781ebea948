"""The `torch` back end. Every derivative of the scan is another scan, so only the states are kept for them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from deltaflux.ops.ssm_scan import tree
from deltaflux.ops.ssm_scan.problem import Problem

_EARLIER, _LATER = slice(None, -1), slice(1, None)


class _Scan(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, transition: Tensor, reverse: bool) -> Tensor:
        # The sum is a copy to work in, which `vmap` maps wherever it maps the matrix.
        return tree.scan_(x + transition.new_zeros(()).to(x), transition, reverse)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, transition, ctx.reverse = inputs
        ctx.sources, ctx.targets = (_LATER, _EARLIER) if ctx.reverse else (_EARLIER, _LATER)
        ctx.save_for_backward(output, transition)
        ctx.save_for_forward(output, transition)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, transition = ctx.saved_tensors
        adjoints = _Scan.apply(gradient, transition.mT, not ctx.reverse)
        if not ctx.needs_input_grad[1]:
            return adjoints, None, None
        outer = torch.einsum("bti,btj->ij", adjoints[:, ctx.targets], states[:, ctx.sources])
        return adjoints, outer.to(transition.device).double(), None

    @staticmethod
    def jvp(ctx: Any, x: Tensor, change: Tensor, _: None) -> Tensor:
        states, transition = ctx.saved_tensors
        added = states[:, ctx.sources] @ change.to(states).mT
        x = x + pad(added, (0, 0, 0, 1) if ctx.reverse else (0, 0, 1, 0))
        return _Scan.apply(x, transition, ctx.reverse)  # type: ignore[no-any-return]


class _System(NamedTuple):
    """The matrices in the state's dtype. `B` includes the time step."""

    A: Tensor
    B: Tensor
    C: Tensor
    dt: float | Tensor

    def scan(self, u: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        A, B, C, dt = self
        if u.shape[1] == 1:
            state = state + torch.addmm(dt * (state @ A.mT), u[:, 0], B.mT)
            return (state @ C.mT)[:, None], state
        states = _Scan.apply(torch.cat([state[:, None], u @ B.mT], 1), tree.transition(A, dt), False)
        return states[:, 1:] @ C.mT, states[:, -1]

    def lifted_scan(self, u: Tensor, state: Tensor, span: int) -> tuple[Tensor, Tensor]:
        """Take `span` tokens as one step, and form only the states between such steps."""
        (A, B, C, dt), (batch, tokens, width) = self, u.shape
        power = torch.linalg.matrix_power(tree.transition(A, dt), span)
        if not tree.fits(power):
            return self.scan(u, state)
        inward, outward = [B], [C + dt * (C @ A)]  # M^j B and C M^(j + 1)
        for _ in range(span - 1):
            inward.append(inward[-1] + dt * (A @ inward[-1]))
            outward.append(outward[-1] + dt * (outward[-1] @ A))
        steps, left = divmod(tokens, span)
        blocks, to_state = u[:, : steps * span].reshape(batch, steps, span * width), torch.cat(inward[::-1], 1)
        responses = C @ to_state
        within = torch.cat([pad(responses, (-later * width, later * width)) for later in reversed(range(span))])
        states = _Scan.apply(torch.cat([state[:, None], blocks @ to_state.mT], 1), power, False)
        y = (states[:, :-1] @ torch.cat(outward).mT + blocks @ within.mT).view(batch, steps * span, len(C))
        if not y.sum().isfinite():  # A later token's NaN would reach earlier ones through the zeros of `within`.
            return self.scan(u, state)
        if left == 0:
            return y, states[:, -1]
        last, state = self.scan(u[:, -left:], states[:, -1])
        return torch.cat([y, last], 1), state


def forward(problem: Problem) -> tuple[Tensor, Tensor]:
    dtype, dt, state, span = problem.state_dtype, problem.time_step, problem.initial_state, problem.lift
    u, A, B, C = (x.to(dtype) for x in problem[:4])
    state, system = u.new_zeros(len(u), len(A)) if state is None else state.to(dtype), _System(A, dt * B, C, dt)
    with torch.autocast(u.device.type, enabled=False):
        y, state = system.scan(u, state) if span == 1 else system.lifted_scan(u, state, span)
    return y.to(problem.u.dtype).contiguous(), state.clone(memory_format=torch.contiguous_format)
