import importlib.util
import os

import pytest
import torch

if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.
    import interpreter_repairs

    interpreter_repairs.install()

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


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

    allocate = Problem.new_outputs
    monkeypatch.setattr(
        Problem, "new_outputs", lambda self: tuple(x if x is None else x.fill_(torch.nan) for x in allocate(self))
    )
