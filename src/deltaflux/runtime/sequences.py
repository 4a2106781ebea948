"""Check indices and cut sequences into chunks with PyTorch operations, never reading a GPU tensor on the host."""

from typing import NamedTuple

import torch
from torch import Tensor

BAD_OFFSETS = "cu_seqlens must not decrease, and must lie between 0 and T"
LONG_SEQUENCE = "decode takes one token for each sequence, so cu_seqlens must rise by at most 1"
BAD_SLOTS = "state_indices must be less than the number of slots"


def _require(valid: Tensor, message: str, detail: str, indices: Tensor) -> None:
    """Raise ValueError on the CPU; elsewhere, fail a device assertion."""
    if valid.device.type != "cpu":
        torch._assert_async(valid, message)
    elif not valid:
        raise ValueError(f"{message}{detail}, got {indices}")


def check_offsets(cu_seqlens: Tensor, tokens: int, single: bool) -> None:
    """With `single`, no sequence may have more than one token."""
    lengths = cu_seqlens.diff()
    inside = ((cu_seqlens >= 0) & (cu_seqlens <= tokens)).all()
    _require(inside & (lengths >= 0).all(), BAD_OFFSETS, f" = {tokens}", cu_seqlens)
    if single:
        _require((lengths <= 1).all(), LONG_SEQUENCE, "", cu_seqlens)


def check_slots(indices: Tensor, slots: int) -> None:
    _require((indices < slots).all(), BAD_SLOTS, f", {slots}", indices)
    if indices.device.type == "cpu":
        used = indices[indices >= 0]
        _require(torch.tensor(len(used.unique()) == len(used)), "state_indices must not repeat a slot", "", indices)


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
