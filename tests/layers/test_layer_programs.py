"""The example of training, and the layer's jobs of the benchmark."""

import runpy
from pathlib import Path

import pytest
import torch

from cases import DEVICE
from deltaflux.bench import runner
from deltaflux.bench.jobs import JOBS, layer


def train(arguments):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/train_language_model.py"))["main"](arguments)


def test_training_follows_the_torch_back_end(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    options = f"--steps 25 --batch 2 --length 80 --heads 1 --layers 1 --generate 5 --plot {tmp_path}/loss.png".split()
    losses, expected = (train(options + more) for more in ([], ["--backend", "torch"]))
    assert losses == pytest.approx(expected, rel=1e-2 if DEVICE.type == "cuda" else 1e-4)  # A GPU trains in bfloat16.
    assert losses[-1] < 0.8 * losses[0]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert "\nThe " in capsys.readouterr().out


@pytest.mark.parametrize(("name", "message"), [("short.txt", "longer than --length 256"), ("none.txt", "No such file")])
def test_training_on_a_file_that_will_not_do(name, message, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(SystemExit, match="2"):
        train([str(tmp_path / name)])
    assert message in capsys.readouterr().err


@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("job", layer.JOBS)
def test_the_benchmark_checks_and_runs_each_problem(job, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(layer, "SIZES", dict(zip(layer.SIZES, (32, 2, 4, 16, 24), strict=True)))
    monkeypatch.setattr(runner.timing, "eager_time", lambda call, device: len(call()))
    monkeypatch.setitem(JOBS, job, JOBS[job]._replace(problems=lambda gpu: layer.JOBS[job].problems(False)))
    for problem in JOBS[job].problems(False):
        ours, refused = runner.measure(job, problem, torch.float32, DEVICE, ["auto", "torch"], [])
        assert (ours.failure, refused.failure) == (None, "a patched layer chooses its own back ends")
        assert 0 < ours.error < 2e-4
