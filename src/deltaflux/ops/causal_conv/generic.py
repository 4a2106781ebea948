"""The `torch` back end: put each sequence's history before its tokens, and sum shifted copies of the result."""

from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.causal_conv.problem import Problem, Update, as_rows
from deltaflux.ops.drafts.generic import first_slots, lay_out, walk
from deltaflux.runtime.pools import read_states, write_states


def forward(problem: Problem) -> tuple[Tensor, Tensor | None]:
    x, weight, bias, state, cu_seqlens = problem[:5]
    tokens, width, size = x.shape[1], weight.shape[1], problem.history
    state = problem.new_state().zero_() if state is None else state
    wide = torch.promote_types(torch.promote_types(x.dtype, state.dtype), torch.float32)
    rows, history, taps = x.to(wide), state.mT.to(wide), weight.to(wide).T.contiguous()
    if cu_seqlens is None or problem.sequences == 0:
        owned = None if cu_seqlens is None else x.new_zeros(tokens, 1, dtype=torch.bool)
        joined = torch.cat([history if cu_seqlens is None else rows.new_zeros(1, size, x.shape[2]), rows], 1)
        windows = [joined.narrow(1, size - width + 1 + j, tokens) for j in range(width)]
        final = joined[: len(state), tokens:]
    else:
        offsets, token = cu_seqlens.long().contiguous(), torch.arange(tokens, device=x.device)
        owned = ((token >= offsets[0]) & (token < offsets[-1]))[:, None]
        place = token + size * torch.searchsorted(offsets[:-1], token, right=True)
        extra = torch.arange(len(state) * size, device=x.device).view(len(state), size)
        places = torch.cat([place, (offsets[:-1, None] + extra).flatten()])
        joined = torch.cat([rows[0], history.flatten(0, 1)])
        joined = torch.zeros_like(joined).index_copy(0, places, joined)
        windows = [joined.index_select(0, (place - width + 1 + j).clamp(min=0))[None] for j in range(width)]
        final = joined[offsets[1:, None] + extra]
    if owned is not None:
        windows = [window.where(owned, 0) for window in windows]
    y = windows[0] * taps[0] if bias is None else torch.addcmul(bias.to(wide), windows[0], taps[0])
    for window, tap in zip(windows[1:], taps[1:], strict=True):
        y = torch.addcmul(y, window, tap)
    y = torch.nn.functional.silu(y) if problem.activation else y
    y = (y if owned is None else y.where(owned, 0)).to(x.dtype).contiguous()
    if not problem.output_final_state:
        return y, None
    return y, final.mT.to(state.dtype, copy=True, memory_format=torch.contiguous_format)


def update(problem: Update) -> None:
    assert problem.out is not None
    x, out, offsets = as_rows(problem, problem.x), as_rows(problem, problem.out), problem.cu_seqlens
    plain = Problem(x, problem.weight, problem.bias, problem.state, offsets, problem.activation, True, None)

    def advance(state: Tensor, token: Tensor) -> tuple[Any, Tensor]:
        y, final = forward(plain._replace(x=token[:, None], state=state, cu_seqlens=None))
        return final, y[:, 0]

    routes = problem.routes()
    first = read_states(problem.state, first_slots(problem.drafts, problem.bounds, routes))
    if problem.drafting:
        steps = lay_out(problem.drafts, problem.bounds, offsets, x.shape[1], routes.padding)
        walk(steps, advance, [x], first.to(torch.promote_types(first.dtype, x.dtype)), problem.step_pool, out)
        return
    y, final = forward(plain._replace(state=first))
    write_states(problem.state, routes.target, final)  # type: ignore[arg-type]
    padding = routes.padding[:, None]
    if offsets is not None:
        owner = torch.searchsorted(offsets[1:].contiguous(), torch.arange(x.shape[1], device=x.device), right=True)
        padding = torch.cat([routes.padding, routes.padding.new_ones(1)])[owner]
    out.copy_(y.masked_fill_(padding[..., None], 0))
