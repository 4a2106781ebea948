"""The configurations of the scan kernel."""

from typing import NamedTuple

import torch

from deltaflux.ops.delta_rule.problem import Problem


class Config(NamedTuple):
    scans: int  # Scan roles, of 64 value columns each.
    tiles: int  # Tile roles, which take the chunks in turn.
    registers: tuple[int, ...]  # Of those roles but the first, which gets what is left.
    depths: tuple[int, int, int]  # As `allocate_buffers` takes them.
    saving_depths: tuple[int, int, int]  # In training, which needs room for what it saves.
    cost: float  # Microseconds for a chunk, on an H100.

    def slices(self, columns: int) -> int:
        """The programs that this many columns take."""
        return -(-columns // (64 * self.scans))

    def constants(self, saving: bool) -> tuple[object, ...]:
        """The kernel's SCANS, TILES, DEPTHS, WARPS and REGISTERS. The three small roles have a warp each."""
        warps, registers = (4,) * len(self.registers) + (1, 1, 1), (*self.registers, 32, 32, 32)
        return self.scans, self.tiles, self.saving_depths if saving else self.depths, warps, registers


NARROW = Config(1, 2, (136, 136), (4, 3, 4), (4, 3, 3), cost=1.5)
WIDE = Config(2, 1, (176, 128), (4, 3, 2), (3, 3, 2), cost=2.35)
WIDE_SUMMARY = Config(2, 2, (144, 80, 80), (4, 4, 4), (4, 4, 4), cost=1.55)


def widest(problem: Problem) -> Config:
    """float16 lacks the registers for WIDE."""
    return WIDE if problem.v.shape[3] > 64 and problem.v.dtype == torch.bfloat16 else NARROW


def summarising(problem: Problem) -> Config:
    """For the summaries of a forward scan."""
    return WIDE_SUMMARY if widest(problem) == WIDE else NARROW
