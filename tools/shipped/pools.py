from collections.abc import Iterator

import torch

from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.kernel_arguments import plan_guard
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch
from shipped.delta_rule import make_problem


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    """A prefill with every option of a pool, on the target's fastest back end."""
    backend = "hopper" if target == "sm_90a" else "triton"
    indices = ("state_indices", "write_indices", "checkpoint_tokens", "checkpoint_slots")
    problem = make_problem(torch.bfloat16, 128, 128, True)._replace(
        form="prefill",
        backend=backend,
        output_final_state=False,
        fresh=torch.zeros(1, dtype=torch.bool),
        **dict.fromkeys(indices, torch.zeros(1, dtype=torch.int32)),
    )
    outputs = problem.new_outputs()
    yield from plan_guard(problem, outputs[0], overlap=backend == "hopper")
    yield from backends.plan(problem, backend, outputs, gpu, False)
