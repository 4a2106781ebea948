"""Compile every shipped kernel configuration for a target, with no GPU, and print what each one uses.

python tools/inspect_kernels.py sm_90a [--only hopper] [--json]
"""

import argparse
import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.ops.gates import portable as gates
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


def make_problem(dtype: torch.dtype, keys: int, values: int, options: bool, tokens: int = 100) -> Problem:
    """A call with every option, which needs the most of everything, or with none."""
    q, v, gate = torch.zeros(1, tokens, 2, keys), torch.zeros(1, tokens, 4, values), torch.zeros(1, tokens, 4)
    flags = ("output_final_state", "use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel")
    tensors = {
        "initial_state": torch.zeros(1, 4, keys, values),
        "A_log": torch.zeros(4),
        "dt_bias": torch.zeros(4),
        "cu_seqlens": torch.tensor([0, tokens]),
    }
    extras = {**dict.fromkeys(flags, True), **tensors} if options else {}
    return Problem(q.to(dtype), q.to(dtype), v.to(dtype), gate, gate.to(dtype), **extras)


def rule_launches(target: str) -> Iterator[Launch]:
    """Each dtype with each size of keys and all options; then unaligned sizes, and no options."""
    gpu = Gpu(amd=target.startswith("gfx"), processors=132)
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    calls = [(dtype, keys, 128, True) for dtype, keys in itertools.product(dtypes, (64, 128, 256))]
    calls += [(torch.bfloat16, 5, 7, True), (torch.bfloat16, 96, 192, True), (torch.bfloat16, 128, 128, False)]
    for backend, call in itertools.product(("hopper", "triton") if target == "sm_90a" else ("triton",), calls):
        problem = make_problem(*call)
        if backends.LIMITS[backend](problem) is None:
            yield from backends.kernels(backend).plans(problem, *problem.new_outputs(), gpu)
    for keys, v_first, decode in itertools.product((5, 128, 256), (False, True), (False, True)):
        problem = make_problem(torch.bfloat16, keys, keys, True)._replace(state_v_first=v_first)
        if decode:
            problem = problem._replace(form="decode", output_final_state=False, state_indices=torch.tensor([0]))
        yield from backends.kernels("recurrent").plans(problem, *problem.new_outputs(), gpu)


def gate_launches() -> Iterator[Launch]:
    for heads in (32, 30):
        a, parameter = torch.zeros(100, heads, dtype=torch.bfloat16), torch.zeros(heads)
        yield gates.plan(a, a, parameter, parameter, (a.float(), a))
        yield gates.plan(a, a, parameter, parameter, (a, a), (a.float(), a, a.float()))


def launches(target: str) -> dict[str, Launch]:
    """By a name that tells the compiled kernels apart."""
    named = {}
    for launch in (*rule_launches(target), *gate_launches()):
        dtypes = [str(x.dtype)[len("torch.") :] for x in launch.arguments if hasattr(x, "dtype")][:6]
        named[f"{launch.kernel.__name__} {'/'.join(dtypes)} {launch.constants}"] = launch
    return named


def inspect(launch: Launch) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as output:
        kernel = launch.compile()
    log, code = output.getvalue(), kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    spills = re.search(r"(\d+) bytes spill stores", log) or re.search(r"private_segment_fixed_size:\s+(\d+)", code)
    if spills is None:
        raise RuntimeError(f"the compiler reported no resources: {log}")
    return {
        "shared_bytes": kernel.metadata.shared,
        "spill_bytes": int(spills[1]),
        "remarks": sorted(set(re.findall(r"\((C\d+)\)", log))),  # Such as C7512: wgmma serialised.
        "setmaxnreg": "setmaxnreg" in code,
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
    reports = {name: inspect(launch) for name, launch in launches(options.target).items() if options.only in name}
    print(json.dumps(reports) if options.json else "\n".join(f"{name}\n    {r}" for name, r in reports.items()))


if __name__ == "__main__":
    main()
