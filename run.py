"""Set up a virtual environment in .venv, and run a task in it. Needs only Python.

python run.py demo | info | bench [options]    the `deltaflux` command
python run.py test [pytest options]            the tests, with the GPU ones if there is a GPU
python run.py lint                             ruff and mypy
python run.py check [pytest options]           lint and test, side by side
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
EXTRAS = {"demo": "", "info": "", "bench": "[bench]", "test": "[test]", "lint": "[plot,lint]", "check": "[test,lint]"}
TRITONS = {version: ENVIRONMENT / f"triton-{version}" for version in ("3.6.0", "3.9.0")}
"""The oldest Triton that is supported, and the newest that a torch release pins, each in a folder apart from torch's.
Kernels must compile on both."""
# Few of the installed modules are ever imported, and Python compiles those then.
INSTALL = ["pip", "install", "--quiet", "--no-compile"]
LINT = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]]
TEST = ["pytest", "--numprocesses", "auto", "--maxprocesses", "16"]


def run(*commands: list[str], cwd: Path | None = ROOT) -> None:
    """Run Python modules side by side, and exit if one fails."""
    processes = [subprocess.Popen([PYTHON, "-m", *command], cwd=cwd) for command in commands]
    if failures := [status for process in processes if (status := process.wait())]:
        sys.exit(failures[0])


def main(task: str = "", *options: str) -> None:
    if task not in EXTRAS:
        sys.exit(__doc__)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every process would compile PyTorch again.
    if not PYTHON.exists():
        print(f"Installing into {ENVIRONMENT}. PyTorch is large, so the first run takes minutes.", flush=True)
        venv.create(ENVIRONMENT, with_pip=True)
    installs = [[*INSTALL, "--editable", f".{EXTRAS[task]}"]]
    if task in ("test", "check") and sys.platform == "linux":
        os.environ["DELTAFLUX_TEST_TRITONS"] = os.pathsep.join(map(str, TRITONS.values()))
        missing = {version: folder for version, folder in TRITONS.items() if not folder.exists()}
        installs += [[*INSTALL, "--no-deps", "--target", str(x), f"triton=={v}"] for v, x in missing.items()]
    run(*installs)
    checks = {"lint": LINT, "test": [[*TEST, *options]], "check": [*LINT, [*TEST, *options]]}
    if task in checks:
        run(*checks[task])
    else:
        run(["deltaflux", task, *options], cwd=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
