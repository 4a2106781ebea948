"""Every shipped configuration compiles for every target, within its resources. Needs no GPU.

DELTAFLUX_TEST_TRITONS is a search path of folders that each hold a Triton, oldest first.
By default the installed one is used.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOOL = ROOT / "tools" / "inspect_kernels.py"
TRITONS = os.environ.get("DELTAFLUX_TEST_TRITONS", "").split(os.pathsep)
OLDEST, NEWEST = TRITONS[0], TRITONS[-1]
# Code for sm_80 also runs on sm_86 and sm_89, which have less shared memory.
SHARED_KIB = {"sm_90a": 227, "sm_80": 99, "sm_100a": 227, "gfx942": 64}
# Gluon changes most between releases, so its kernels compile on both ends.
RUNS = [
    ("sm_90a", OLDEST, ""),
    ("sm_90a", NEWEST, "hopper"),
    ("gfx942", OLDEST, ""),
    ("sm_80", NEWEST, ""),
    ("sm_100a", NEWEST, ""),
]
# The compiler frees and allocates many small blocks. With these settings of glibc it takes a tenth less time.
_MALLOC = {"tcache_count": 30000, "mxfast": 0, "trim_threshold": 2 * 10**9, "top_pad": 2**25, "mmap_threshold": 2**25}
TUNABLES = ":".join(f"glibc.malloc.{name}={value}" for name, value in (_MALLOC | {"hugetlb": 1}).items())


@pytest.mark.long
@pytest.mark.parametrize(("target", "triton", "only"), RUNS, ids=lambda text: Path(text).name or "any")
def test_every_configuration_compiles(target, triton, only, tmp_path):
    if not triton:
        pytest.importorskip("triton")
    path = os.pathsep.join(filter(None, (triton, os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    environment.setdefault("GLIBC_TUNABLES", TUNABLES)
    command = [sys.executable, TOOL, target, "--only", only, "--json"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    reports = json.loads(process.stdout)

    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    kernels = set(re.findall(r"^def ((?:triton|hopper)_\w+|guard_offsets)\(", source, re.MULTILINE))
    kernels = {kernel for kernel in kernels if only in kernel}
    assert {name.split()[0] for name in reports} == {x for x in kernels if target == "sm_90a" or "hopper" not in x}
    for name, report in reports.items():
        assert report["shared_bytes"] <= 1024 * SHARED_KIB[target], name
        assert report["remarks"] == [], name
        # An impossible register budget compiles without setmaxnreg.
        assert report["setmaxnreg"] == report["warp_specialised"], name
        # A spilled accumulator takes more than this; a few spilled addresses do not.
        assert report["spill_bytes"] <= 1024, name
