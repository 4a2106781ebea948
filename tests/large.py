import pytest


def large(test):
    """Tests that need much memory share one worker, and hand the memory back."""
    return pytest.mark.xdist_group("large")(pytest.mark.usefixtures("_large")(test))
