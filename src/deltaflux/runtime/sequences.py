"""Check indices and cut sequences into chunks with PyTorch operations, never reading a GPU tensor on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.runtime.pools import CHECKPOINT_STEP, Checkpoints, Routes, Slots, as_slots, resolve, resolve_checkpoints

BAD_OFFSETS = "cu_seqlens must not decrease, and must lie between 0 and T"
LONG_SEQUENCE = "decode takes one token for each sequence, so cu_seqlens must rise by at most 1"
BAD_SLOTS = "state_indices must be less than the number of slots"
BAD_STOPS = "checkpoints.tokens must be rising multiples of 64 up to their sequence's length, and then zeros"
BAD_ROWS = "checkpoints.slots must be less than the number of rows"


def require(valid: Tensor, message: str, detail: str, indices: Tensor) -> None:
    """Raise ValueError on the CPU; elsewhere, fail a device assertion."""
    if valid.device.type != "cpu":
        torch._assert_async(valid, message)
    elif not valid:
        raise ValueError(f"{message}{detail}, got {indices}")


def check_offsets(cu_seqlens: Tensor, tokens: int, single: bool) -> None:
    """With `single`, no sequence may have more than one token."""
    lengths = cu_seqlens.diff()
    inside = ((cu_seqlens >= 0) & (cu_seqlens <= tokens)).all()
    require(inside & (lengths >= 0).all(), BAD_OFFSETS, f" = {tokens}", cu_seqlens)
    if single:
        require((lengths <= 1).all(), LONG_SEQUENCE, "", cu_seqlens)


def check_slots(indices: Tensor | Slots, size: int) -> None:
    """Only the CPU looks for a slot that one sequence writes and another uses."""
    slots = as_slots(indices)
    for x in (slots.read,) if slots.write is None else (slots.read, slots.write):
        require((x < size).all(), BAD_SLOTS, f", {size}", x)
    if slots.read.is_cpu:
        source, target, _ = resolve(slots, size)
        if not _are_apart(target, source[source != target]):
            raise ValueError(f"state_indices must not repeat a slot that is written, got {indices}")


def check_checkpoints(
    checkpoints: Checkpoints, cu_seqlens: Tensor | None, length: int, routes: Routes, pool: Tensor
) -> None:
    """Only the CPU looks for a row that is written twice, or that is also a slot in use."""
    (tokens, rows), states = resolve_checkpoints(checkpoints, routes.padding), checkpoints.states
    lengths = length if cu_seqlens is None else cu_seqlens.diff()[:, None]
    inside = (tokens >= 0) & (tokens <= lengths) & (tokens % CHECKPOINT_STEP == 0)
    earlier, later = tokens[:, :-1], tokens[:, 1:]
    rising = (later == 0) | ((earlier > 0) & (earlier < later))
    require(inside.all() & rising.all(), BAD_STOPS, "", checkpoints.tokens)
    require((rows < len(states)).all(), BAD_ROWS, f", {len(states)}", rows)
    if rows.is_cpu:
        shared = (states.data_ptr(), states.stride(0)) == (pool.data_ptr(), pool.stride(0))
        if not _are_apart(rows, torch.cat(routes[:2]) if shared else rows[:0]):
            raise ValueError(f"checkpoints.slots must not repeat a row, or name a slot in use, got {rows}")


def _are_apart(written: Tensor, others: Tensor) -> bool:
    used = written[written >= 0]
    return len(used.unique()) == len(used) and not torch.isin(others, used).any()


def count_blocks(cu_seqlens: Tensor | None, batch: int, tokens: int, size: int) -> int:
    """How many numbers `device.sequences.locate_block` uses for blocks of `size` tokens."""
    return batch * ((tokens + size - 1) // size) if cu_seqlens is None else tokens // size + cu_seqlens.shape[0] - 1


class Chunks(NamedTuple):
    """Chunks restart at each sequence. Their number depends on shapes alone, so the last few may be empty."""

    token: Tensor  # [chunks, size]: the token in each place
    present: Tensor  # [chunks, size]: whether the place is used
    sequence: Tensor  # [chunks]
    first: Tensor  # [chunks]: whether the chunk starts its sequence
    last: Tensor  # [chunks]: whether it ends it
    place: Tensor  # [T]: each token's place, counted through all chunks
    owned: Tensor  # [T]: whether the token is in a sequence

    def gather(self, x: Tensor) -> Tensor:
        """[B, T, ...] to [B, chunks, size, ...], with zeros in unused places."""
        return _select(x, self.token.flatten(), self.present.flatten()).view(len(x), *self.token.shape, *x.shape[2:])

    def scatter(self, x: Tensor) -> Tensor:
        """[B, chunks, size, ...] to [B, T, ...], with zeros for tokens in no sequence."""
        return _select(x.flatten(1, 2), self.place, self.owned)


def _select(x: Tensor, index: Tensor, keep: Tensor) -> Tensor:
    return x.index_select(1, index).masked_fill_(~keep.view(-1, *[1] * (x.dim() - 2)), 0)


def cut(cu_seqlens: Tensor | None, tokens: int, size: int, device: torch.device) -> Chunks:
    """Plan chunks of `size` for at least one token and one sequence. A dense batch has the same plan in every row."""
    offsets = torch.arange(2, device=device) * tokens if cu_seqlens is None else cu_seqlens.long().contiguous()
    sequences = len(offsets) - 1
    starts, ends = offsets[:-1], offsets[1:]
    counts = (ends - starts + size - 1) // size
    chunk_ends = counts.cumsum(0)
    chunk_starts = chunk_ends - counts

    chunk = torch.arange(min(tokens, (tokens + sequences * (size - 1)) // size), device=device)
    sequence = torch.searchsorted(chunk_ends, chunk, right=True).clamp(max=sequences - 1)
    within = chunk - chunk_starts[sequence]
    token = (starts[sequence] + within * size)[:, None] + torch.arange(size, device=device)
    present = token < ends[sequence, None]

    index = torch.arange(tokens, device=device)
    owner = torch.searchsorted(ends, index, right=True).clamp(max=sequences - 1)
    place = chunk_starts[owner] * size + index - starts[owner]
    owned = (index >= offsets[0]) & (index < offsets[-1])
    last = chunk == chunk_ends[sequence] - 1
    return Chunks(
        token.clamp(0, tokens - 1), present, sequence, within == 0, last, place.clamp(0, token.numel() - 1), owned
    )
