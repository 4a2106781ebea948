"""What a kernel's configuration may depend on in a GPU."""

import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    amd: bool
    processors: int


@functools.cache
def describe_gpu(device: torch.device) -> Gpu:
    """For CPU tensors under Triton's interpreter, an NVIDIA GPU with one processor."""
    if device.type != "cuda":
        return Gpu(amd=False, processors=1)
    return Gpu(torch.version.hip is not None, torch.cuda.get_device_properties(device).multi_processor_count)
