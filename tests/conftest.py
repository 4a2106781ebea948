import importlib.util
import os
from functools import partial

import pytest
import torch

from workers import IS_WORKER, _compile_once, pytest_collection_modifyitems  # noqa: F401

if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    import interpreter_repairs
    import interpreter_speed

    interpreter_repairs.install()
    interpreter_speed.install()

if IS_WORKER:
    torch.set_num_threads(1)

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    # --hypothesis-profile long is for a GPU. Only "explore" draws other examples on each run.
    _COMMON = {"deadline": None, "database": None, "suppress_health_check": [*HealthCheck]}
    settings.register_profile("quick", max_examples=20 if torch.cuda.is_available() else 8, derandomize=True, **_COMMON)
    settings.register_profile("long", max_examples=200, derandomize=True, **_COMMON)
    settings.register_profile("explore", max_examples=300, derandomize=False, print_blob=True, **_COMMON)
    settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _forget_recordings():
    """A recording from another test would hide a configuration that this one forces."""
    from deltaflux.runtime.replay import recordings

    recordings.clear()


@pytest.fixture(autouse=True)
def _poison_new_tensors(monkeypatch):
    """Outputs start as NaN, so that an element a kernel fails to write cannot pass."""
    from deltaflux.ops.delta_rule.problem import Problem

    allocate, allocate_gradients = Problem.new_outputs, Problem.new_gradients

    def poisoned(problem):
        return tuple(x if x is None or x is problem.out else x.fill_(float("nan")) for x in allocate(problem))

    def poisoned_gradients(problem):
        gradients = allocate_gradients(problem)
        return gradients._make(x if x is None else x.fill_(float("nan")) for x in gradients)

    monkeypatch.setattr(Problem, "new_outputs", poisoned)
    monkeypatch.setattr(Problem, "new_gradients", poisoned_gradients)


@pytest.fixture
def compile_fully():
    """`torch.compile(fullgraph=True)`. On a CPU it stops before Inductor, which would need a C++ compiler."""
    torch.compiler.reset()
    return partial(torch.compile, fullgraph=True, backend="inductor" if torch.cuda.is_available() else "aot_eager")


@pytest.fixture(params=["torch", "triton"])
def portable_backend(request):
    """The back ends of operations that have no Hopper kernel."""
    from cases import DEVICE
    from deltaflux.runtime.dispatch import why_unusable

    if reason := why_unusable(request.param, DEVICE):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def _large():
    yield
    torch.cuda.empty_cache()
