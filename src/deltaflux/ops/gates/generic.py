"""The `torch` back end."""

import torch
from torch import Tensor


def decay_gate(a: Tensor, A_log: Tensor, dt_bias: Tensor | None) -> Tensor:
    """-exp(A_log) softplus(a + dt_bias), in a's dtype. Above 40, softplus(x) is x even in float64."""
    x = a if dt_bias is None else a + dt_bias.to(a.dtype)
    return -A_log.to(a.dtype).exp() * torch.nn.functional.softplus(x, threshold=40)


def forward(a: Tensor, b: Tensor, A_log: Tensor, dt_bias: Tensor | None, g_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    wide = torch.float64 if torch.float64 in (a.dtype, g_dtype) else torch.float32
    beta = b.to(torch.promote_types(b.dtype, torch.float32)).sigmoid()
    return decay_gate(a.to(wide), A_log, dt_bias).to(g_dtype).contiguous(), beta.to(b.dtype).contiguous()
