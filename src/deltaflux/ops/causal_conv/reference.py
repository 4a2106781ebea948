"""The causal convolution, token by token in float64."""

from itertools import pairwise

import torch
from torch import Tensor


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The function that `deltaflux.causal_conv1d` computes, with the same arguments and float64 results."""
    x, weight, (channels, width) = x.double(), weight.double(), weight.shape
    if cu_seqlens is None:
        spans = [(row, 0, x.shape[1]) for row in range(len(x))]
    else:
        spans = [(0, start, end) for start, end in pairwise(cu_seqlens.tolist())]
    states = x.new_zeros(len(spans), channels, width) if initial_state is None else initial_state.double()
    y, final = torch.zeros_like(x), torch.empty_like(states)
    for n, (row, start, end) in enumerate(spans):
        inputs = torch.cat([states[n], x[row, start:end].T], 1)
        final[n] = inputs[:, end - start :]
        if end > start:
            windows = inputs[:, states.shape[2] - width + 1 :].unfold(1, width, 1)  # [D, tokens, W]
            total = (windows * weight[:, None]).sum(2).T + (0 if bias is None else bias.double())
            y[row, start:end] = total * total.sigmoid() if activation else total
    return y, final if output_final_state else None
