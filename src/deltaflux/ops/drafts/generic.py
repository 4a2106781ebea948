"""Drafts in PyTorch operations: check their values, and take all sequences through them a token at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.drafts.problem import BAD_COUNTS, BAD_PARENTS, BAD_STEP_SLOTS, TOO_MANY, Bounds, Drafts
from deltaflux.runtime.pools import Routes, Slots, resolve, write_states
from deltaflux.runtime.sequences import require


class Steps(NamedTuple):
    """[N, D] each."""

    token: Tensor  # Counted through the batch.
    present: Tensor  # Padding has no tokens.
    parent: Tensor | None
    slot: Tensor | None  # Or -1 for none.


def find_routes(slots: Slots | None, pool: Tensor) -> Routes:
    """Without indices, a sequence's slot is its own number."""
    return resolve(slots or Slots(torch.arange(len(pool), device=pool.device)), len(pool))


def _lengths(cu_seqlens: Tensor | None, tokens: int, padding: Tensor) -> Tensor:
    return torch.where(padding, 0, tokens if cu_seqlens is None else cu_seqlens.diff())


def lay_out(drafts: Drafts, bounds: Bounds, cu_seqlens: Tensor | None, tokens: int, padding: Tensor) -> Steps:
    """`tokens` is T, and `padding` marks the sequences that are."""
    step = torch.arange(min(bounds.width, tokens), device=padding.device)
    first = torch.arange(len(padding), device=padding.device) * tokens if cu_seqlens is None else cu_seqlens[:-1]
    present = step < _lengths(cu_seqlens, tokens, padding)[:, None]
    parent, slot = (x if x is None else x[:, : len(step)].long() for x in drafts[:2])
    return Steps(
        torch.where(present, first[:, None] + step, 0),
        present,
        None if parent is None else torch.where(present & (step > 0), parent, -1),
        None if slot is None else torch.where(present & (slot > bounds.padding), slot, -1),
    )


def accepted_slots(slots: Tensor, counts: Tensor, bounds: Bounds) -> Tensor:
    """The slot of each sequence's last accepted step, or -1 if there is no such slot."""
    slot = slots.gather(1, (counts.long() - 1).clamp(0, slots.shape[1] - 1)[:, None])[:, 0].long()
    valid = (counts > 0) & (counts <= slots.shape[1]) & (slot > bounds.padding) & (slot < bounds.size)
    return torch.where(valid, slot, -1)


def check_accepted(slots: Tensor, counts: Tensor, bounds: Bounds, padding: Tensor) -> None:
    require((padding | (counts == 0) | (accepted_slots(slots, counts, bounds) >= 0)).all(), BAD_COUNTS, "", counts)


def first_slots(drafts: Drafts, bounds: Bounds, routes: Routes) -> Tensor:
    """The slot that each sequence starts from, or -1 for zeros."""
    if drafts.slots is None or drafts.resume is None:
        return routes.source
    resumes = (drafts.resume > 0) & (routes.source >= 0)
    return torch.where(resumes, accepted_slots(drafts.slots, drafts.resume, bounds), routes.source)


def check_values(drafts: Drafts, bounds: Bounds, cu_seqlens: Tensor | None, tokens: int, routes: Routes) -> None:
    """Only the CPU looks for a slot that is written twice, or that belongs to another sequence."""
    lengths = _lengths(cu_seqlens, tokens, routes.padding)
    require((lengths <= bounds.width).all(), TOO_MANY, f", {bounds.width}", lengths)
    _, _, parent, slot = lay_out(drafts, bounds, cu_seqlens, tokens, routes.padding)
    if parent is not None:
        earlier = parent < torch.arange(parent.shape[1], device=parent.device)
        require((earlier & (parent >= -1)).all(), BAD_PARENTS, "", parent)
    if drafts.slots is not None and drafts.resume is not None:
        check_accepted(drafts.slots, drafts.resume, bounds, routes.source < 0)
    if slot is not None:
        require((slot < bounds.size).all(), BAD_STEP_SLOTS, f", {bounds.size}", slot)
    if slot is not None and slot.is_cpu:
        writers = [(x, n) for n, row in enumerate(slot.tolist()) for x in row if x >= 0]
        used = [] if drafts.states is not None else [routes.target, first_slots(drafts, bounds, routes)]
        owners = dict(writers)
        if len(owners) < len(writers) or any(owners.get(x, n) != n for y in used for n, x in enumerate(y.tolist())):
            raise ValueError(f"drafts.slots must not repeat a slot, or name another sequence's, got {drafts.slots}")


def walk(
    steps: Steps,
    advance: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor],
    state: Tensor,
    pool: Tensor,
    out: Tensor,
) -> tuple[Tensor, list[Tensor]]:
    """Fill `out`, and the steps' slots in `pool`, from the states [N, ...] and inputs [B, T, ...].

    `advance` takes states and one token of each input, and returns the next states, the outputs and anything else.
    This returns the states after the last tokens of chains, and those other results as [N, D, ...].
    """
    count, width = steps.token.shape
    rows = [x.flatten(0, 1)[steps.token] for x in inputs]
    history = state.expand(width + 1, *state.shape).clone() if steps.parent is not None else state
    results = []
    for t in range(width):
        if steps.parent is not None:
            state = history[steps.parent[:, t].clamp(-1, t - 1) + 1, torch.arange(count, device=state.device)]
        new, *others = advance(state, *(x[:, t] for x in rows))
        state = torch.where(steps.present[:, t].view(-1, *[1] * (state.dim() - 1)), new, state)
        results.append(others)
        if steps.parent is not None:
            history[t + 1] = state
        if steps.slot is not None:
            write_states(pool, steps.slot[:, t], state)
    outputs, *others = [torch.stack(x, dim=1) for x in zip(*results, strict=True)] or [out]
    flat = out.new_zeros(out.shape[0] * out.shape[1], *out.shape[2:])
    if results:
        write_states(flat, torch.where(steps.present, steps.token, -1).flatten(), outputs.flatten(0, 1))
    out.copy_(flat.view(out.shape))
    return state, others


def find_paths(steps: Steps) -> Tensor:
    """[N, D]: for each token, a bit for itself and for each that it builds on."""
    count, width = steps.token.shape
    paths = steps.token.new_zeros(count, width + 1)
    for t in range(width):
        before = (
            paths[:, t] if steps.parent is None else paths.gather(1, steps.parent[:, t, None].clamp(-1, t) + 1)[:, 0]
        )
        paths[:, t + 1] = before | (torch.ones_like(before) << t)
    return paths[:, 1:]
