import pytest

from cases import DEVICE
from deltaflux import chunk_gated_delta_rule, recurrent_gated_delta_rule
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.dispatch import why_unusable

_VARIANTS = ["torch", "cpu", "cpu-recurrent", "triton", "triton-recurrent"]
_VARIANTS += [pytest.param(name, marks=pytest.mark.gpu) for name in ("hopper", "hopper-wide")]


@pytest.fixture(params=_VARIANTS)
def variant(request):
    return request.param


@pytest.fixture
def backend(variant, monkeypatch):
    """Each back end, with each of its kernels and configurations forced in turn, whatever the size of the inputs."""
    name = variant.split("-")[0]
    if reason := why_unusable(name, DEVICE):
        pytest.skip(reason)
    monkeypatch.setattr(backends, "recurrent_tokens", lambda *_: 2**31 if variant == "triton-recurrent" else 0)
    if variant == "triton-recurrent" and DEVICE.type == "cpu":
        # The interpreter's time goes by the number of programs.
        kernels = backends.kernels("recurrent")
        shipped = kernels.configs
        monkeypatch.setattr(kernels, "configs", lambda problem: [shipped(problem)[0]._replace(values=64)])
    if variant == "hopper-wide":
        kernels = backends.kernels(name)

        def choose_wide(problem, gpu):
            if kernels.WIDE not in kernels.configs(problem):
                pytest.skip("the wide configuration is not used for these inputs")
            return kernels.WIDE

        monkeypatch.setattr(kernels, "choose_config", choose_wide)
    return name


@pytest.fixture
def run(variant, backend):
    """Call the back end on a dict of inputs. Inputs outside its documented limits skip the test."""
    function = recurrent_gated_delta_rule if variant.endswith("recurrent") else chunk_gated_delta_rule

    def call(inputs):
        if reason := backends.LIMITS[backend](Problem(**inputs)):
            pytest.skip(reason)
        return function(**inputs, backend=backend)

    return call
