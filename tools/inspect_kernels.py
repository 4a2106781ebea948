"""Compile every shipped kernel configuration for a target, with no GPU, and print what each one uses.

python tools/inspect_kernels.py sm_90a [--only hopper] [--json]
"""

import argparse
import contextlib
import gc
import importlib
import io
import json
import pkgutil
import re
import time
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

import shipped
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90a": GPUTarget("cuda", 90, 32),
    "sm_100a": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class CompileOnlyDriver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0


def launches(target: str) -> dict[str, Launch]:
    """By a name that tells the compiled kernels apart."""
    gpu, named = Gpu(amd=target.startswith("gfx"), processors=132, large_products=target in ("sm_90a", "sm_100a")), {}
    modules = [importlib.import_module(f"shipped.{module.name}") for module in pkgutil.iter_modules(shipped.__path__)]
    for launch in (launch for module in modules for launch in module.launches(target, gpu)):
        tensors = [x for x in launch.arguments if x is None or hasattr(x, "dtype")][:8]
        dtypes = ["-" if x is None else str(x.dtype).removeprefix("torch.") for x in tensors]
        named[f"{launch.kernel.__name__} {'/'.join(dtypes)} {launch.constants}"] = launch
    return named


def inspect(launch: Launch) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        start = time.perf_counter()
        kernel = launch.compile()
    log, code = output.getvalue(), kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    spills = re.search(r"(\d+) bytes spill stores", log) or re.search(r"private_segment_fixed_size:\s+(\d+)", code)
    if spills is None:
        raise RuntimeError(f"the compiler reported no resources: {log}")
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "shared_bytes": kernel.metadata.shared,
        "spill_bytes": int(spills[1]),
        "remarks": sorted(set(re.findall(r"\((C\d+)\)", log))),  # Such as C7512: wgmma serialised.
        "setmaxnreg": "setmaxnreg" in code,
        "warp_specialised": "warp_specialize" in kernel.asm["ttgir"],
        "warpgroup_products": "wgmma.mma" in code or "tcgen05.mma" in code,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--only", default="", help="kernels whose description holds this")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    triton.runtime.driver.set_active(CompileOnlyDriver(TARGETS[options.target]))
    triton.knobs.nvidia.dump_ptxas_log = True
    triton.knobs.compilation.always_compile = True  # A kernel from the disk cache has no log.
    gc.set_threshold(50_000)
    reports = {name: inspect(launch) for name, launch in launches(options.target).items() if options.only in name}
    print(json.dumps(reports) if options.json else "\n".join(f"{name}\n    {r}" for name, r in reports.items()))


if __name__ == "__main__":
    main()
