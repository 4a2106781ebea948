"""Prefill through a pool of states, beside the same call without one and beside gathering and scattering."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux import Checkpoints, Slots, chunk_gated_delta_rule, prefill_gated_delta_rule
from deltaflux.bench.accuracy import result_error
from deltaflux.bench.inputs import RAGGED, Shape, exact_result, make_inputs
from deltaflux.bench.job import Inputs, Job, Problems
from deltaflux.bench.timing import Call

SHAPES = (
    Shape(16, 32, (256,)),
    Shape(16, 32, (2048,)),
    Shape(16, 32, (8192,)),
    Shape(16, 32, RAGGED),
    Shape(16, 32, (4096,) * 8),
    Shape(16, 32, (64,) * 64),
    Shape(2, 8, (32768,)),
)
_PAGE_REST = 2**14
"""The elements of a page that belong to other states."""


def _inputs(shape: Shape, extra: str, dtype: torch.dtype, device: torch.device) -> Inputs:
    """Every other slot of a paged pool, in reverse. A checkpoint is the last that its sequence can have."""
    inputs = make_inputs(shape, "raw", dtype, device)
    states, count = inputs.pop("initial_state"), len(shape.lengths)
    del inputs["output_final_state"]
    pages = states.new_zeros(2 * count + 1, states[0].numel() + _PAGE_REST)
    pool = pages[:, _PAGE_REST:].unflatten(1, states.shape[1:])
    read = torch.arange(2 * count, 0, -2, dtype=torch.int32, device=device)
    pool[read] = states
    inputs |= {"state": pool, "state_indices": Slots(read, fresh=read < 0, padding=0)}
    if extra == "checkpoint":
        inputs["checkpoints"] = Checkpoints(pool, inputs["cu_seqlens"].diff() // 64 * 64, read - 1)
    return inputs | {"batch_invariant": extra == "invariant"}


def _problems(gpu: bool) -> Problems:
    shapes, extras = SHAPES if gpu else SHAPES[:1], ("slots", "checkpoint", "invariant")
    return {f"{shape} {extra}": partial(_inputs, shape, extra) for shape in shapes for extra in extras}


def _without_pool(inputs: Inputs) -> Inputs:
    own = ("state", "state_indices", "checkpoints", "batch_invariant")
    plain = {name: x for name, x in inputs.items() if name not in own}
    return plain | {"initial_state": inputs["state"][inputs["state_indices"].read], "output_final_state": True}


def _gather_and_scatter(inputs: Inputs) -> Call:
    pool, slots, plain = inputs["state"], inputs["state_indices"], _without_pool(inputs)
    read, fresh = slots.read.long(), slots.fresh[:, None, None, None]

    def call() -> Tensor:
        o, pool[read] = chunk_gated_delta_rule(**plain | {"initial_state": pool[read].masked_fill_(fresh, 0)})
        return o

    return call


def _checker(inputs: Inputs) -> Callable[[Any], float]:
    exact, pool, read = exact_result(_without_pool(inputs)), inputs["state"], inputs["state_indices"].read
    return lambda result: result_error((result, pool[read]) if isinstance(result, Tensor) else result, exact)


JOBS = {
    "prefill-pool": Job(
        prefill_gated_delta_rule,
        _problems,
        {
            "no pool": lambda inputs: partial(chunk_gated_delta_rule, **_without_pool(inputs)),
            "gather and scatter": _gather_and_scatter,
        },
        _checker,
    )
}
