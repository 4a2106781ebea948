"""The `torch` back end."""

import torch
from torch import Tensor

from deltaflux.ops.gated_rms_norm.problem import Problem


def forward(problem: Problem) -> tuple[Tensor]:
    wide = torch.promote_types(problem.x.dtype, torch.float32)
    x, gate, root = problem.x.to(wide), problem.gate.to(wide), problem.eps**0.5
    size = x.detach().abs().amax(-1, keepdim=True).clamp(min=root)  # It cancels, and keeps the squares in range.
    x = x / size
    y = x * (x.square().mean(-1, keepdim=True) + (root / size).square()).rsqrt()
    y = y if problem.weight is None else y * problem.weight.to(wide)
    y = y * (gate.sigmoid() if problem.activation == "sigmoid" else torch.nn.functional.silu(gate))
    return (y.to(problem.x.dtype).contiguous(),)
