"""Merge a tensor's leading dimensions for a kernel that works row by row."""

from torch import Tensor


def as_rows(x: Tensor, *inner: int) -> tuple[Tensor, Tensor]:
    """x as [rows, *inner], and the tensor to pass for it, which is x itself unless that took a copy."""
    rows = x.reshape(-1, *inner)
    return rows, x if rows.data_ptr() == x.data_ptr() else rows
