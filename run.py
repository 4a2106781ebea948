"""Set up a virtual environment in .venv, and run a task in it. Needs only Python.

python run.py demo | info | bench [options]    the `deltaflux` command
python run.py test [pytest options]            the tests, with the GPU ones if there is a GPU
python run.py lint                             ruff and mypy
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
EXTRAS = {"demo": "", "info": "", "bench": "[bench]", "test": "[test]", "lint": "[plot,lint]"}
TRITONS = ("3.6.0", "3.9.0")
"""The oldest Triton that is supported, and the newest that a torch release pins. Kernels must compile on both."""


def python(*arguments: str, cwd: Path | None = ROOT) -> None:
    if status := subprocess.call([PYTHON, *arguments], cwd=cwd):
        sys.exit(status)


def install_tritons() -> str:
    """Put each in a folder of its own, apart from torch's, and return the folders as a search path."""
    folders = [ENVIRONMENT / f"triton-{version}" for version in TRITONS]
    for version, folder in zip(TRITONS, folders, strict=True):
        if not folder.exists():
            python("-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder), f"triton=={version}")
    return os.pathsep.join(map(str, folders))


def main(task: str = "", *options: str) -> None:
    if task not in EXTRAS:
        sys.exit(__doc__)
    if not PYTHON.exists():
        print(f"Installing into {ENVIRONMENT}. PyTorch is large, so the first run takes minutes.", flush=True)
        venv.create(ENVIRONMENT, with_pip=True)
    python("-m", "pip", "install", "--quiet", "--editable", f".{EXTRAS[task]}")
    if task == "test":
        if sys.platform == "linux":
            os.environ["DELTAFLUX_TEST_TRITONS"] = install_tritons()
        python("-m", "pytest", "--numprocesses", "auto", "--maxprocesses", "16", *options)
    elif task == "lint":
        python("-m", "ruff", "check")
        python("-m", "ruff", "format", "--check")
        python("-m", "mypy")
    else:
        python("-m", "deltaflux", task, *options, cwd=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
