"""The benchmark's sweep over shapes, and its plot."""

from unittest import mock

import pytest

from cases import DEVICE, FP32
from deltaflux import chunk_gated_delta_rule
from deltaflux.bench import report, runner
from deltaflux.bench.inputs import Shape, make_inputs
from deltaflux.bench.jobs import JOBS
from deltaflux.bench.jobs import delta_rule_sweep as sweep

JOB = JOBS["prefill-sweep"]


def test_the_points_span_the_ranges():
    points = [*sweep.points()]
    assert (points, len(JOB.problems(True))) == ([*sweep.points()], 60)
    sizes = [(point.shape.heads, len(point.shape.lengths), sum(point.shape.lengths)) for point in points]
    assert [(min(x), max(x)) for x in zip(*sizes, strict=True)] == [(2, 64), (1, 512), (64, 262_144)]
    assert all(min(point.shape.lengths) > 0 for point in points)
    assert all(max(x.shape.lengths) - min(x.shape.lengths) <= 1 for x in points if x.lengths == "equal")
    assert any(len(x.shape.lengths) > 50 and 2 * max(x.shape.lengths) > sum(x.shape.lengths) for x in points)


@pytest.mark.parametrize("head", [0, -1])
def test_the_check_sees_a_wrong_head(head):
    inputs = make_inputs(Shape(2, 6, (70, 3), keys=16, values=24), "slow", FP32, DEVICE)
    error_of, (o, state) = JOB.checker(inputs), chunk_gated_delta_rule(**inputs, backend="torch")
    assert error_of((o[0], state)) < 1e-5
    state[:, head] *= 1.5
    assert error_of((o, state)) == pytest.approx(0.5, rel=1e-4)


def test_one_check_serves_every_library(monkeypatch):
    problems = {"tiny": lambda *kind: make_inputs(Shape(1, 2, (5,), keys=16, values=24), "slow", *kind)}
    checker = mock.Mock(wraps=JOB.checker)
    monkeypatch.setitem(JOBS, "prefill-sweep", JOB._replace(problems=lambda gpu: problems, checker=checker))
    monkeypatch.setattr(runner.timing, "_EAGER_SECONDS", 0)
    rows = [*runner.measure("prefill-sweep", "tiny", FP32, DEVICE, ["torch", "torch"], [])]
    assert ([row.failure for row in rows], checker.call_count) == ([None, None], 1)


def test_the_plot_shows_each_lead(tmp_path, monkeypatch):
    first, second, *_ = JOB.problems(True)
    times = {first: {"deltaflux": 10.0, "fla": 50.0, "flashinfer": 25.0}, second: {"deltaflux": 10.0, "fla": None}}
    rows = [runner.Measurement("prefill-sweep", p, "", x, device_us=t) for p in times for x, t in times[p].items()]
    plot = mock.Mock(wraps=JOB.plot)
    monkeypatch.setitem(JOBS, "prefill-sweep", JOB._replace(plot=plot))
    report.write_plot(tmp_path / "sweep.svg", "a GPU", [rows])
    assert plot.call_args.args[0].lines[0].get_xydata().tolist() == [[64, 2.5]]
    assert "Tokens in all" in (tmp_path / "sweep.svg").read_text(encoding="utf-8")
