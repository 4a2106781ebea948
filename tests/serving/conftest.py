import pytest

from deltaflux.ops.delta_rule import backends


class _Everything(set):
    def __contains__(self, item):
        return True


@pytest.fixture
def _compile_only_what_runs(monkeypatch):
    """These tests make many kinds of call, and each would compile the kernels of every length."""
    monkeypatch.setattr(backends, "_compiled_kinds", _Everything())
