import itertools
from collections.abc import Iterator

import torch

from deltaflux.ops.delta_rule import backends, training
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.launch import Launch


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


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# Calls that between them select every configuration: whether each is needed for training, and whether for its cuts.
CALLS = {
    "hopper": [((BF16, 128, 128, True), True, True), ((FP16, 64, 64, False), False, True)],
    "triton": [
        ((BF16, 128, 128, True), True, False),
        ((BF16, 256, 7, False), True, False),
        ((FP16, 128, 128, True), True, False),
        ((FP16, 256, 128, True), False, True),
        ((FP32, 128, 128, False), False, True),
        ((FP32, 256, 128, True), True, False),
    ],
}


def launches(target: str, gpu: Gpu) -> Iterator[Launch]:
    for backend in ("hopper", "triton") if target == "sm_90a" else ("triton",):
        for call, trains, cuts in CALLS[backend]:
            problem = make_problem(*call)._replace(backend=backend, batch_invariant=not cuts)
            outputs, module = problem.new_outputs(), training.saving_kernels(problem, backend)
            if backend == "hopper" or not trains:  # Saving only adds to a `triton` scan.
                yield from backends.plan(problem, backend, outputs, gpu, True)
            if trains:
                given = (*outputs, *module.new_saved(problem, gpu))
                yield from training.plan_forward(module, problem, given, gpu, True)
                sums = training.new_sums(module, problem, gpu)
                yield from training.plan_backward(module, problem, given, sums, gpu, True)
                yield from training.plan_gates(problem, sums, problem.new_gradients()[3:7])
    for keys, v_first, decode in itertools.product((128, 256), (False, True), (False, True)):
        problem = make_problem(torch.bfloat16, keys, keys, True)._replace(state_v_first=v_first)
        if decode:
            problem = problem._replace(form="decode", output_final_state=False, state_indices=torch.tensor([0]))
        yield from backends.kernels("portable.recurrent").plans(problem, *problem.new_outputs(), gpu)
