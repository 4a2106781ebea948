"""The package as users meet it: importing, the command, the wheel, and the code in the manual."""

import json
import os
import re
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch

from cases import DEVICE
from deltaflux import chunk_gated_delta_rule
from deltaflux.bench import jobs, report, runner
from deltaflux.bench.accuracy import relative_error, result_error
from deltaflux.bench.inputs import Shape
from deltaflux.cli import main

ROOT = Path(__file__).parents[1]
TINY = Shape(1, 2, (70, 3), keys=16, values=24)


def python(*arguments, cwd=None, **variables):
    environment = os.environ | {"TRITON_INTERPRET": "0"} | variables
    process = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def test_import_is_silent_and_loads_no_compiler():
    later = {"triton", "numba", "torch._dynamo", "rich", "fla", "transformers"}
    process = python("-c", f"import sys, deltaflux; assert not {later} & set(sys.modules)")
    assert process.stdout + process.stderr == ""


def test_it_runs_without_triton():
    program = "import sys; sys.modules['triton'] = None; from deltaflux.cli import main\n"
    output = python("-c", program + "sys.exit(main(['info']) or main(['demo', '--tokens', '70']))").stdout
    assert re.search(r"triton +not usable: Triton is not installed\n.*\n +torch +usable", output)
    assert "back end  cpu" in output or torch.cuda.is_available()


def test_the_demo_runs_from_a_wheel(tmp_path):
    pytest.importorskip("hatchling")
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/deltaflux/py.typed").exists()
    output = python("-m", "deltaflux", "demo", "--tokens", "70", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")).stdout
    assert re.search(r"back end .*\nerror .*\nspeed .* tokens a second", output)


def test_the_code_in_the_manual_runs():
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    examples = [re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL) for page in pages]
    assert examples[0]
    python("-c", "import sys\nfor page in sys.argv[1:]: exec(page, {})", *map("\n".join, examples))


@pytest.fixture
def _tiny_benchmark(monkeypatch):
    monkeypatch.setattr(jobs.delta_rule, "PREFILL_SHAPES", (TINY,))
    for name, job in jobs.JOBS.items():
        monkeypatch.setitem(jobs.JOBS, name, job._replace(problems=lambda gpu, job=job: job.problems(False)))


@pytest.mark.usefixtures("_tiny_benchmark")
def test_bench_writes_a_table_json_and_a_plot(tmp_path, capsys):
    names = ["prefill", "recurrent", "decode", "gates"]
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]
    assert main(["bench", *names, "--peers", *files]) == 0
    assert "eager time" in capsys.readouterr().out
    rows = json.loads((tmp_path / "a.json").read_text())["measurements"]
    assert {row["job"] for row in rows} == set(names)
    assert all(row["eager_us"] > 0 and row["error"] < 6e-3 for row in rows)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.usefixtures("_tiny_benchmark")
def test_bench_does_not_time_a_wrong_result(monkeypatch, capsys):
    wrong = partial(chunk_gated_delta_rule, scale=1.0)
    monkeypatch.setitem(jobs.JOBS, "prefill", jobs.JOBS["prefill"]._replace(function=wrong))
    assert main(["bench", "prefill", "--only", "slow", "--peers"]) == 1
    assert "deltaflux gave no time: error" in capsys.readouterr().out


@pytest.mark.usefixtures("_tiny_benchmark")
def test_a_peer_that_fails_is_reported():
    ours, peer = runner.measure("prefill", f"{TINY} slow", torch.float32, DEVICE, ["auto"], ["flashinfer"])
    assert (ours.failure, peer.time) == (None, None)
    assert "K = V = 128" in peer.failure


def test_the_lead_is_over_the_fastest_peer():
    times = {"deltaflux": 10.0, "fla": 50.0, "flash_qla": None, "flashinfer": 25.0}
    rows = [runner.Measurement("prefill", "problem", "bfloat16", name, device_us=t) for name, t in times.items()]
    assert list(report.tables(rows)[0].columns[-1].cells) == ["2.50x"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "prefill", "--only", "nothing"], "matches none of: 16/32 1x256"),
        (["bench", "--json", "no/such/a.json"], "does not exist"),
        (["bench", "nothing"], "prefill, recurrent, decode"),
        (["demo", "--tokens", "0"], "must be positive"),
    ],
)
def test_bad_options(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_the_error_is_the_worst_heads():
    expected = torch.tensor([[1.0], [1e-3], [1e-9]], dtype=torch.float64)
    assert relative_error(expected * torch.tensor([[1.0], [1.5], [3.0]]), expected, 0) == pytest.approx(0.5)
    good, bad = torch.ones(1, 1, 1, 1), torch.full((1, 1, 1, 1), torch.nan)
    assert not result_error((good, bad), (good.double(), good.double())) <= 1
