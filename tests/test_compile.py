"""Every shipped configuration compiles for every target, within its resources. Needs no GPU.

DELTAFLUX_TEST_TRITONS is a search path of folders that each hold a Triton; by default the installed one is used.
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
SHARED_KIB = {"sm_90a": 227, "sm_80": 163, "sm_89": 99, "sm_100a": 227, "gfx942": 64}


@pytest.mark.parametrize("triton", TRITONS, ids=lambda folder: Path(folder).name or "installed")
@pytest.mark.parametrize("target", SHARED_KIB)
def test_every_configuration_compiles(target, triton, tmp_path):
    if not triton:
        pytest.importorskip("triton")
    path = os.pathsep.join(filter(None, (triton, os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    process = subprocess.run([sys.executable, TOOL, target, "--json"], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    reports = json.loads(process.stdout)

    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    kernels = set(re.findall(r"^def ((?:triton|hopper)_\w+|guard_offsets)\(", source, re.MULTILINE))
    assert {name.split()[0] for name in reports} == {x for x in kernels if target == "sm_90a" or "hopper" not in x}
    for name, report in reports.items():
        assert report["shared_bytes"] <= 1024 * SHARED_KIB[target], name
        assert report["remarks"] == [], name
        # An impossible register budget compiles without setmaxnreg.
        assert report["setmaxnreg"] == report["warp_specialised"], name
        # Triton 3.6 can miscompile a wgmma that feeds another, which the rule's portable kernels would have.
        assert not (name.startswith("triton_chunk") and report["warpgroup_products"]), name
        # A spilled accumulator takes more than this; a few spilled addresses do not.
        assert report["spill_bytes"] <= 1024, name
