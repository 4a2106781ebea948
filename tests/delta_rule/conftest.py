from functools import partial

import pytest
import torch

from cases import DEVICE
from deltaflux import chunk_gated_delta_rule
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.inputs import describe
from deltaflux.runtime.dispatch import why_unusable

_VARIANTS = ["torch", "triton", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "hopper-wide"))]


@pytest.fixture(params=_VARIANTS)
def backend(request, monkeypatch):
    """Each back end. Small inputs never select the wide Hopper configuration, so one variant forces it."""
    name = request.param.removesuffix("-wide")
    if reason := why_unusable(name, DEVICE):
        pytest.skip(reason)
    if name != request.param:
        kernels = backends.kernels(name)

        def choose_wide(problem, gpu):
            if kernels.WIDE not in kernels.configs(problem):
                pytest.skip("the wide configuration is not used for these inputs")
            return kernels.WIDE

        monkeypatch.setattr(kernels, "choose_config", choose_wide)
    return name


@pytest.fixture
def run(backend):
    """Call the back end on a dict of inputs. Inputs outside its documented limits skip the test."""

    def call(inputs):
        if reason := backends.LIMITS[backend](describe(**inputs)):
            pytest.skip(reason)
        return chunk_gated_delta_rule(**inputs, backend=backend)

    return call


@pytest.fixture
def compile_fully():
    """`torch.compile(fullgraph=True)`. On a CPU it stops before Inductor, which would need a C++ compiler."""
    torch.compiler.reset()
    return partial(torch.compile, fullgraph=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager")
