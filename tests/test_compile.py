"""Every shipped configuration compiles for every target, within its resources. Needs no GPU.

DELTAFLUX_TEST_TRITONS is a search path of folders that each hold a Triton, oldest first.
By default the installed one is used.
"""

import json
import os
import re
import subprocess
import sys
from itertools import pairwise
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


def _output(triton, *arguments, **variables):
    """Of a Python program that uses this Triton, and not its interpreter."""
    if not triton:
        pytest.importorskip("triton")
    path = os.pathsep.join(filter(None, (triton, str(TOOL.parent), os.environ.get("PYTHONPATH"))))
    environment = {"GLIBC_TUNABLES": TUNABLES, **os.environ, "PYTHONPATH": path, "TRITON_INTERPRET": "0", **variables}
    process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.long
@pytest.mark.parametrize(("target", "triton", "only"), RUNS, ids=lambda text: Path(text).name or "any")
def test_every_configuration_compiles(target, triton, only, tmp_path):
    reports = _output(triton, TOOL, target, "--only", only, "--json", TRITON_CACHE_DIR=str(tmp_path))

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


_KEYS = """
import json, sys, inspect_kernels, triton.language as tl
from deltaflux.runtime.launch import source_key
kernels = [x.kernel for x in inspect_kernels.launches("sm_90a").values()][::int(sys.argv[1])]
keys = {x.__name__: source_key(x) for x in kernels}
used = {(x.__name__, name, repr(value)) for x in kernels for (name, _), (value, _) in x.used_global_vals.items()
        if isinstance(value, tl.constexpr)}
print(json.dumps([keys, sorted(used)]))
"""


def test_a_kernel_has_the_same_cache_key_in_any_process():
    (keys, constants), (other_keys, _) = (_output(OLDEST, "-c", _KEYS, step) for step in ("1", "-1"))
    assert keys == other_keys
    # Triton 3.6 orders a kernel's constants of one name by the addresses of their modules.
    assert [first for first, second in pairwise(constants) if first[:2] == second[:2]] == []
