"""Block sizes and precisions of the portable kernels."""

from typing import NamedTuple

import torch

from deltaflux.runtime.devices import Gpu


class Config(NamedTuple):
    chunk: int  # Tokens a step.
    keys: int  # Columns of a block of the state.
    values: int  # Value columns a program.
    stages: int
    precision: str  # As `device.products` names them.
    inverse_precision: str
    warps: int


def choose_config(dtype: torch.dtype, keys: int, gpu: Gpu) -> Config:
    """Sizes measured on an H100. Each fits the 64 KiB of shared memory of the smallest supported GPU.

    Chunks and value blocks stay under 64 rows. From there on Triton 3.6 uses wgmma, which it can miscompile when
    one product feeds another, and short chunks are faster anyway because their inverse is.
    """
    # Only some AMD GPUs have TF32, and all of them have float32 products.
    eleven_bits, exact = ("ieee", "ieee") if gpu.amd else ("tf32", "split")
    if dtype == torch.float32:
        return (
            Config(16, 64, 16, 1, exact, exact, warps=4) if keys > 128 else Config(16, 64, 16, 2, exact, exact, warps=2)
        )
    precision = "bf16" if dtype == torch.bfloat16 else eleven_bits
    return Config(16, 64, 16 if keys > 128 else 32, 2, precision, eleven_bits, warps=2)
