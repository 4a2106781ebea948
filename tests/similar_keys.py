"""Ill-conditioned inputs of the gated delta rule, and the plain implementation that sets their 16-bit tolerance."""

import torch
from torch.nn.functional import normalize

from cases import Case


def similar_keys(cosine, beta, dtype, heads):
    def edit(x):
        x["k"] = normalize(cosine**0.5 * x["k"][:, :1] + (1 - cosine) ** 0.5 * x["k"], dim=-1)
        x["g"].fill_(-0.001)
        x["beta"].fill_(beta)

    return Case(tokens=512, key_heads=heads, heads=heads, keys=128, values=32, dtype=dtype, edit=edit)


def plain_chunked(inputs, head):
    """One head's chunked form in float64, with the operands of each product rounded as a kernel must round them."""
    dtype = inputs["v"].dtype

    def rounded(x):
        return x.to(dtype).double()

    state, outputs = inputs["initial_state"][0, head].double(), []
    chunks = (inputs[name][0, :, head].double().split(64) for name in ("q", "k", "v", "g", "beta"))
    for q, k, v, g, beta in zip(*chunks, strict=True):
        gate, q = g.cumsum(0)[:, None], q * q.shape[1] ** -0.5
        decay = (gate - gate.T).exp().tril() * beta
        inverse = torch.linalg.inv(torch.eye(len(g)) + (decay * (k @ k.T)).tril(-1).half().double())
        y = rounded(inverse) @ rounded(v - gate.exp() * (k @ rounded(state)))
        outputs.append(rounded(gate.exp() * (q @ rounded(state)) + rounded(decay * (q @ k.T)) @ rounded(y)))
        # The last term is zero. Its gradient is the product of the state and its gradient, with both rounded.
        keep = gate[-1].exp()
        state = keep.detach() * state + rounded((keep - keep.detach()) * rounded(state.detach()))
        state = state + k.T @ rounded((gate[-1] - gate).exp() * beta[:, None] * y)
    return torch.cat(outputs)[None, :, None], state[None, None]


def one_head(tensors, head, axes=(2, 1)):
    return [x.narrow(axis, head, 1).cpu() for x, axis in zip(tensors, axes, strict=True)]
