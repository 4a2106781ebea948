"""Keep pytest-xdist's workers busy, and keep them from compiling the same kernel."""

import hashlib
import importlib.util
import os
import random

import pytest
import torch
from filelock import FileLock

IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def pytest_collection_modifyitems(items):
    if IS_WORKER and torch.cuda.is_available():
        # Neighbouring tests share their kernels, so all workers would wait for the same one.
        random.Random(0).shuffle(items)
    if IS_WORKER:
        items.sort(key=lambda item: item.get_closest_marker("long") is None)


def _describe_launch(launch):
    dtypes = [getattr(x, "dtype", x is None) for x in launch.arguments]
    return launch.kernel.__name__, launch.constants, launch.warps, launch.stages, dtypes


@pytest.fixture(scope="session", autouse=IS_WORKER)
def _compile_once(tmp_path_factory):
    """A worker that needs a kernel which another is compiling waits, and then finds it in the cache on disk."""
    from deltaflux.runtime.cpu.kernel import Kernel

    folder = tmp_path_factory.getbasetemp().parent

    def in_turn(compile_kernel, describe):
        def compile_in_turn(self):
            with FileLock(folder / f"{hashlib.sha256(repr(describe(self)).encode()).hexdigest()}.lock"):
                return compile_kernel(self)

        return compile_in_turn

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Kernel, "_compile", in_turn(Kernel._compile, lambda kernel: kernel._name))
        if importlib.util.find_spec("triton"):
            from deltaflux.runtime.launch import Launch

            patch.setattr(Launch, "compile", in_turn(Launch.compile, _describe_launch))
        yield
