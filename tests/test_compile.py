"""Every shipped configuration compiles for every target, within its resources. Needs no GPU.

DELTAFLUX_TEST_TRITONS is a search path of folders that each hold a Triton; by default the installed one is used.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).parents[1] / "tools" / "inspect_kernels.py"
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

    kernels = {
        "guard_offsets",
        "triton_chunk_forward",
        "triton_recurrent",
        "triton_gates",
        *(["hopper_chunk_forward"] if target == "sm_90a" else []),
    }
    assert {name.split()[0] for name in reports} == kernels
    for name, report in reports.items():
        hopper = name.startswith("hopper")
        assert report["shared_bytes"] <= 1024 * SHARED_KIB[target], name
        assert report["remarks"] == [], name
        # An impossible register budget compiles without setmaxnreg, and the portable kernel must avoid wgmma.
        assert report["setmaxnreg"] == report["warpgroup_products"] == hopper, name
        # A spilled accumulator takes more than this; a few spilled addresses do not.
        assert report["spill_bytes"] <= 1024, name
