"""The `torch` back end: put each sequence's history before its tokens, and sum shifted copies of the result."""

import torch
from torch import Tensor

from deltaflux.ops.causal_conv.problem import Problem, Update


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


def update(problem: Update) -> Tensor:
    x, pool, indices = problem.rows, problem.state, problem.state_indices
    if len(x) == 0 or len(pool) == 0:
        return problem.x.new_zeros(problem.x.shape)
    if indices is None:
        y, state = forward(Problem(x, problem.weight, problem.bias, pool, None, problem.activation, True, None))
        pool.copy_(state)  # type: ignore[arg-type]
        return y.view(problem.x.shape)
    # Leaving out the padding would need a read on the host, so it repeats a live row, if there is any.
    live = indices >= 0
    source = torch.where(live, torch.arange(len(x), device=x.device), live.int().argmax())
    slot = indices[source].long().clamp(0, len(pool) - 1)
    old = pool.index_select(0, slot)
    new = old.clone()
    y = update(problem._replace(x=x[source], state=new, state_indices=None))
    pool.index_copy_(0, slot, torch.where(live.any(), new, old))
    return y.where(live[:, None, None], 0).view(problem.x.shape)
