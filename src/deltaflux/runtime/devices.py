"""What a kernel's configuration may depend on in a GPU."""

import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    amd: bool
    processors: int
    large_products: bool = False  # Whether tensor cores read operands from shared memory, of which there is plenty.


@functools.cache
def describe_gpu(device: torch.device) -> Gpu:
    """For CPU tensors under Triton's interpreter, an NVIDIA GPU with one processor."""
    if device.type != "cuda":
        return Gpu(amd=False, processors=1)
    amd, properties = torch.version.hip is not None, torch.cuda.get_device_properties(device)
    return Gpu(amd, properties.multi_processor_count, not amd and properties.major in (9, 10))
