"""The layer, and the scan's benchmark."""

import pytest
import torch
from ssm_cases import assert_close

from cases import DEVICE, FP32
from deltaflux.bench import jobs, runner
from deltaflux.nn import GammaSSM
from deltaflux.ops.ssm_scan import reference


@pytest.fixture
def u():
    torch.manual_seed(0)
    return torch.randn(2, 30, 5, device=DEVICE)


@pytest.mark.parametrize("delta_t", [1e-3, 0.1, 5.0])
@pytest.mark.parametrize("size", [1, 9])
def test_it_starts_tridiagonal_and_stable(size, delta_t):
    A = GammaSSM(5, size, delta_t=delta_t).A.detach().double()
    assert A.equal(A.tril(1).triu(-1))
    assert torch.linalg.matrix_norm(torch.eye(size) + delta_t * A, 2) < 1


def test_every_parameter_gets_the_loops_gradient(u):
    layer = GammaSSM(5, 7, 3, learn_delta_t=True, device=DEVICE)
    A = layer.lower.diag(-1) + layer.diagonal.diag() + layer.upper.diag(1)
    results = layer(u), reference.ssm_scan(u, A, layer.B, layer.C, layer.log_delta_t.exp())
    actual, expected = (torch.autograd.grad(y.square().sum() + h.sum(), [*layer.parameters()]) for y, h in results)
    assert len(actual) == 6
    assert_close(actual, expected, 5e-5)


def test_streaming_and_compiling(u, compile_fully):
    layer = GammaSSM(5, 7, device=DEVICE)
    with torch.no_grad():
        y, state = layer(u)
        _, before = compile_fully(layer)(u[:, :-1])
        assert_close(layer(u[:, -1:], before), (y[:, -1:], state), 1e-5)


def test_bad_size():
    with pytest.raises(ValueError, match="state_size must be positive and finite, got 0"):
        GammaSSM(5, 0)


@pytest.mark.parametrize("job", ["ssm-scan", "ssm-train"])
def test_the_baselines_compute_the_same(monkeypatch, job):
    monkeypatch.setattr(jobs.ssm_scan, "SHAPES", ((2, 37, 5, 7),))
    monkeypatch.setattr(runner.timing, "_EAGER_SECONDS", 0)
    rows = [*runner.measure(job, "2x37 D=5 N=7 dense", FP32, DEVICE, ["auto"], [])]
    assert len(rows) == 3
    assert all(row.time > 0 and row.error < 1e-5 for row in rows)
