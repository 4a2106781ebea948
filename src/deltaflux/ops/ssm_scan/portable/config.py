"""Tiles and costs, measured on an H100. Away from Hopper, tiles fit 64 KiB of shared memory.

Tiles depend on widths alone, so no new length or batch size compiles anything.
"""

from typing import NamedTuple

import torch

from deltaflux.ops.ssm_scan.schedule import choose_levels
from deltaflux.runtime.devices import Gpu


class Tile(NamedTuple):
    """One program's share of a product."""

    rows: int
    columns: int
    warps: int


class Sweep(NamedTuple):
    bits: int  # Of the radix.
    levels: int  # Squarings.
    tile: Tile
    programs: int  # The most that run at once.


class Machine(NamedTuple):
    gpu: Gpu
    hopper: bool

    @property
    def stages(self) -> int:
        return 2 if self.gpu.amd else 3

    def precision(self, dtype: torch.dtype = torch.float32) -> str:
        """As `device.products` names it. Only some AMD GPUs have TF32."""
        return "ieee" if self.gpu.amd else "split" if dtype == torch.float32 else "tf32"

    def projection(self, columns: int) -> Tile:
        return Tile(64, 128 if self.hopper and columns % 128 == 0 else min(columns, 64), 4)

    def outer(self, height: int, width: int) -> Tile:
        rows, columns = (128 if self.hopper and size > 64 else 64 for size in (height, width))
        return Tile(rows, columns, rows // 16)

    def squaring(self, width: int) -> Tile:
        """Small tiles shorten a phase, and large ones read less."""
        return Tile(64, 64, 4) if width > 512 else Tile(32, 32, 4)

    def sweep(self, batch: int, tokens: int, width: int) -> Sweep:
        """Costs are in microseconds. Passing from one phase to the next takes about three."""
        merge, square = batch * width**2 / 4e7, 3 + width**3 / 4e7
        if width <= 64:
            bits, levels = 3, choose_levels(tokens, 0.5, merge, square + 2, bits=3)
            return Sweep(bits, levels, Tile(16, width, width // 16), 2 * self.gpu.processors)
        columns = 32 if width <= 256 else 64  # Narrow tiles follow a band closely, and wide ones suit a dense A.
        levels = choose_levels(tokens, 3 + width / 128, merge, square)
        return Sweep(1, levels, Tile(64, columns, 4), 128 // columns * self.gpu.processors)
