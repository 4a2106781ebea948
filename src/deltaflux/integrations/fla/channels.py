"""FLA's recurrence with gates for each channel, which no kernel here has, token by token in PyTorch operations.

S <- exp(g + gk[:, None] + gv) S;   S <- S + k (beta (v - S^T k))^T;   o = scale S^T q
"""

from itertools import pairwise

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.generic import activate
from deltaflux.ops.delta_rule.inputs import check
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.checks import FLOATS, check_shape, check_tensor
from deltaflux.runtime.sequences import check_offsets


def are_gated(gk: Tensor | None, gv: Tensor | None, beta: Tensor) -> bool:
    return gk is not None or gv is not None or beta.dim() == 4


def recurrence(problem: Problem, gk: Tensor | None, gv: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The problem is not yet checked, and its beta may be [B, T, HV, V]."""
    beta = problem.beta if problem.beta.dim() == 4 else None
    problem = check(problem if beta is None else problem._replace(beta=beta[..., 0]))
    for name, x, axis, like in (("gk", gk, "K", problem.k), ("gv", gv, "V", problem.v), ("beta", beta, "V", problem.v)):
        if x is not None:
            check_tensor(name, x, FLOATS, like.device)
            check_shape(name, x, f"[B, T, HV, {axis}]", (*problem.g.shape, like.shape[3]))
    q, k, v, g, beta = activate(problem, *problem[:4], problem.beta[..., None] if beta is None else beta)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    g, zero = g[..., None], torch.zeros_like(g[..., None])
    columns = [x[..., None] for x in (q, k, (g if gk is None else g + gk).exp())]  # [B, T, HV, K, 1]
    rows = [x[..., None, :] for x in (v, beta, (zero if gv is None else zero + gv).exp())]  # [B, T, HV, 1, V]

    initial = v.new_zeros(problem.state_shape) if problem.initial_state is None else problem.initial_state.to(v.dtype)
    initial = initial.mT if problem.state_v_first else initial
    spans = [(slice(None), 0, v.shape[1])]
    if problem.cu_seqlens is not None:
        check_offsets(problem.cu_seqlens, v.shape[1], single=False)
        spans = [(slice(n, n + 1), *span) for n, span in enumerate(pairwise(problem.cu_seqlens.tolist()))]
    o, final = torch.zeros_like(v), torch.empty_like(initial)
    for sequences, start, end in spans:
        state = initial[sequences]
        for t in range(start, end):
            q, k, key_decay, v, beta, value_decay = (x[:, t] for x in (*columns, *rows))
            state = state * key_decay * value_decay
            state = state + k * (beta * (v - (k * state).sum(-2, keepdim=True)))
            o[:, t] = (q * state).sum(-2)
        final[sequences] = state
    return o, (final.mT if problem.state_v_first else final).contiguous() if problem.output_final_state else None
