"""The public arguments of each stage, their validation, and the shapes of the results."""

from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.runtime.checks import FLOATS, check_packing, check_rank, check_shape, check_tensor
from deltaflux.runtime.dispatch import check_backend
from deltaflux.runtime.sequences import count_blocks

CHUNK = 64
BLOCK_SIZES = (16, 32, 64)


class Solve(NamedTuple):
    A: Tensor
    cu_seqlens: Tensor | None
    output_dtype: torch.dtype | None
    backend: str | None

    def new_outputs(self) -> tuple[Tensor]:
        return (self.A.new_empty(self.A.shape, dtype=self.output_dtype),)

    def check(self) -> "Solve":
        if self.output_dtype is not None and self.output_dtype not in FLOATS:
            raise TypeError(f"output_dtype must be a floating-point dtype or None, got {self.output_dtype}")
        size = check_axes(self, A="B, T, H, C")["C"]
        if size not in BLOCK_SIZES:
            raise ValueError(f"A must have shape [B, T, H, C] with a block size C of 16, 32 or 64, got C = {size}")
        return self


class Kkt(NamedTuple):
    k: Tensor
    beta: Tensor
    G: Tensor
    cu_seqlens: Tensor | None
    backend: str | None

    def new_outputs(self) -> tuple[Tensor]:
        return (self.k.new_empty(*self.G.shape, CHUNK, dtype=wide_dtype(self)),)

    def check(self) -> "Kkt":
        check_axes(self, k="B, T, H, K", beta="B, T, HV", G="B, T, HV")
        return self


class WU(NamedTuple):
    k: Tensor
    v: Tensor
    beta: Tensor
    A_inv: Tensor
    G: Tensor
    cu_seqlens: Tensor | None
    backend: str | None

    def new_outputs(self) -> tuple[Tensor, Tensor]:
        return self.k.new_empty(*self.G.shape, self.k.shape[3]), self.v.new_empty(self.v.shape)

    def check(self) -> "WU":
        check_axes(self, k="B, T, H, K", v="B, T, HV, V", beta="B, T, HV", A_inv="B, T, HV, 64", G="B, T, HV")
        return self


class States(NamedTuple):
    k: Tensor
    w: Tensor
    u: Tensor
    G: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None
    output_final_state: bool
    backend: str | None

    def new_outputs(self) -> tuple[Tensor, Tensor, Tensor | None]:
        k, u = self.k, self.u
        state = (u.shape[2], k.shape[3], u.shape[3])
        h = k.new_empty(k.shape[0], count_chunks(k, self.cu_seqlens), *state)
        final = (count_sequences(k, self.cu_seqlens), *state)
        return h, u.new_empty(u.shape), k.new_empty(final, dtype=wide_dtype(self)) if self.output_final_state else None

    def check(self) -> "States":
        if not isinstance(self.output_final_state, int):
            raise TypeError(f"output_final_state must be True or False, got {type(self.output_final_state).__name__}")
        state = {} if self.initial_state is None else {"initial_state": "N, HV, K, V"}
        check_axes(self, k="B, T, H, K", w="B, T, HV, K", u="B, T, HV, V", G="B, T, HV", **state)
        return self


class Output(NamedTuple):
    q: Tensor
    k: Tensor
    v_new: Tensor
    h: Tensor
    G: Tensor
    cu_seqlens: Tensor | None
    scale: float | None
    backend: str | None

    @property
    def query_scale(self) -> float:
        return self.k.shape[3] ** -0.5 if self.scale is None else self.scale

    def new_outputs(self) -> tuple[Tensor]:
        return (self.v_new.new_empty(self.v_new.shape),)

    def check(self) -> "Output":
        if self.scale is not None and not isinstance(self.scale, (float, torch.SymFloat, Real)):
            raise TypeError(f"scale must be a number or None, got {type(self.scale).__name__}")
        check_axes(self, q="B, T, H, K", k="B, T, H, K", v_new="B, T, HV, V", h="B, NT, HV, K, V", G="B, T, HV")
        return self


class Cumsum(NamedTuple):
    g: Tensor
    cu_seqlens: Tensor | None
    backend: str | None

    def new_outputs(self) -> tuple[Tensor]:
        return (self.g.new_empty(self.g.shape, dtype=wide_dtype(self)),)

    def check(self) -> "Cumsum":
        check_axes(self, g="B, T, HV")
        return self


Problem = Solve | Kkt | WU | States | Output | Cumsum


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def count_chunks(x: Tensor, cu_seqlens: Tensor | None) -> int:
    """NT, the length of h. It follows from shapes alone, so a packed h has entries that no chunk uses."""
    return count_blocks(cu_seqlens, 1, x.shape[1], CHUNK)


def wide_dtype(problem: Problem) -> torch.dtype:
    """The dtype of the arithmetic: float64 if a tensor has it or is asked to, and otherwise float32."""
    dtypes = [x.dtype if isinstance(x, Tensor) else x for x in problem]
    return torch.float64 if any([x is torch.float64 for x in dtypes]) else torch.float32


def check_axes(problem: Problem, **shapes: str) -> dict[str, int]:
    """Require the named tensors to agree on the size of each axis, and return the sizes."""
    check_backend(problem.backend)
    first, offsets = check_tensor(problem._fields[0], problem[0], FLOATS), problem.cu_seqlens
    tensors = {name: check_tensor(name, getattr(problem, name), FLOATS, first.device) for name in shapes}
    for name, axes in shapes.items():
        check_rank(name, tensors[name], f"[{axes}]", axes.count(",") + 1)
    if offsets is not None:
        check_packing(offsets, first)

    sizes = {"64": CHUNK, "N": count_sequences(first, offsets), "NT": count_chunks(first, offsets)}
    for name, axes in shapes.items():
        x = tensors[name]
        expected = [sizes.setdefault(axis, size) for axis, size in zip(axes.split(", "), x.shape, strict=True)]
        check_shape(name, x, f"[{axes}]", tuple(expected))
        if any([size == 0 for size in x.shape[2:]]):
            raise ValueError(f"{name} must have heads and columns, got shape {list(x.shape)}")
        if "H" in sizes and "HV" in sizes and sizes["HV"] % sizes["H"]:
            raise ValueError(f"{name} must have a multiple of the {sizes['H']} heads of k, got {sizes['HV']} heads")
    return sizes
