"""The jobs of the gated delta rule on a CPU, beside the PyTorch path of transformers."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux import chunk_gated_delta_rule
from deltaflux.bench.accuracy import relative_error, worst
from deltaflux.bench.inputs import Shape, make_inputs
from deltaflux.bench.job import Inputs, Job, Problems, training_step
from deltaflux.bench.jobs.delta_rule import JOBS as FORWARD_JOBS
from deltaflux.bench.timing import Call

_SHORT, _LONG = Shape(16, 32, (256,)), Shape(16, 32, (2048,))
_OTHERS = (Shape(32, 32, (2048,)), Shape(30, 30, (2048,), 96, 192), Shape(16, 32, (753, 4, 322, 160, 551, 1, 194, 63)))
PREFILL_SHAPES = (_LONG, _SHORT, *_OTHERS, Shape(16, 32, (20_000,)))
TRAINING_SHAPES = (_LONG, *_OTHERS)
DECODE_SHAPES = (Shape(16, 32, (1,)), Shape(16, 32, (1,) * 16), Shape(30, 30, (1,), 96, 192))
_LEAVES = ("q", "k", "v", "g", "beta")


def _inputs(shape: Shape, dtype: torch.dtype, device: torch.device) -> Inputs:
    """What a layer of transformers passes: ready gates, and queries and keys that are left to normalise."""
    inputs = make_inputs(shape, "mixed", dtype, device)
    inputs |= {"initial_state": inputs["initial_state"].mT.contiguous(), "state_v_first": False}
    if len(set(shape.lengths)) == 1:
        inputs |= {name: inputs[name][0].unflatten(0, (len(shape.lengths), -1)) for name in _LEAVES}
        del inputs["cu_seqlens"]
    return inputs | {"use_qk_l2norm_in_kernel": True}


def _decode_inputs(shape: Shape, dtype: torch.dtype, device: torch.device) -> Inputs:
    inputs = _inputs(shape, dtype, device)
    inputs["state"] = inputs.pop("initial_state")
    del inputs["output_final_state"]
    return inputs


def _problems(make: Callable[..., Inputs], shapes: tuple[Shape, ...], gpu: bool) -> Problems:
    return {} if gpu else {str(shape): partial(make, shape) for shape in shapes}


def _transformers(form: str, inputs: Inputs) -> Callable[..., tuple[Tensor, Tensor]]:
    """It takes a key head for each value head, so `_repeat_keys` goes first, and a call for each packed sequence."""
    module = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    function = inspect.unwrap(getattr(module, f"torch_{form}_gated_delta_rule"))  # Its wrapper may choose FLA.
    function = partial(function, output_final_state=True, use_qk_l2norm_in_kernel=True)
    lengths = inputs["cu_seqlens"].diff().tolist() if "cu_seqlens" in inputs else None

    def call(initial_state: Tensor, **others: Any) -> Any:
        if lengths is None:
            return function(*(others[name] for name in _LEAVES), initial_state=initial_state)
        parts = zip(*(others[name].split(lengths, 1) for name in _LEAVES), strict=True)
        results = [function(*x, initial_state=state[None]) for x, state in zip(parts, initial_state, strict=True)]
        return torch.cat([o for o, _ in results], 1), torch.cat([state for _, state in results])

    return call


def _repeat_keys(inputs: Inputs) -> Inputs:
    """Outside the timed call, in the peer's favour."""
    group = inputs["v"].shape[2] // inputs["k"].shape[2]
    return inputs | {name: inputs[name].repeat_interleave(group, 2) for name in "qk"}


def _transformers_prefill(inputs: Inputs) -> Call:
    return partial(_transformers("chunk", inputs), **_repeat_keys(inputs))


def _transformers_decode(inputs: Inputs) -> Call:
    return partial(_transformers("recurrent", inputs), inputs["state"], **_repeat_keys(inputs))


def _step(function: Callable[..., Any], inputs: Inputs) -> Call:
    upstream = torch.randn(inputs["v"].shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return training_step(function, inputs, _LEAVES, upstream.to(inputs["v"].dtype))


def _transformers_step(inputs: Inputs) -> Call:
    return _step(_transformers("chunk", inputs), _repeat_keys(inputs))


def _training_checker(inputs: Inputs) -> Callable[[Any], float]:
    exact: Any = _step(chunk_gated_delta_rule, inputs | {name: inputs[name].double() for name in _LEAVES})()

    def error(results: Any) -> float:
        """The peer's gradients of repeated keys are summed first."""
        summed = [x.double().unflatten(2, (e.shape[2], -1)).sum(3) for x, e in zip(results, exact, strict=True)]
        return worst(relative_error(x, e, 2) for x, e in zip(summed, exact, strict=True))

    return error


def _jobs(name: str, make: Callable[..., Inputs], shapes: tuple[Shape, ...], job: Job) -> dict[str, Job]:
    """Every shape in float32, and the first in bfloat16."""
    narrow = job._replace(problems=partial(_problems, make, shapes[:1]), dtype=torch.bfloat16)
    return {name: job._replace(problems=partial(_problems, make, shapes)), f"{name}-bfloat16": narrow}


_PREFILL = FORWARD_JOBS["prefill"]._replace(peers={"transformers": _transformers_prefill})
_DECODE = FORWARD_JOBS["decode"]._replace(peers={"transformers": _transformers_decode})
_TRAINING = _PREFILL._replace(peers={"transformers": _transformers_step}, checker=_training_checker, bind=_step)
JOBS = {
    **_jobs("cpu-prefill", _inputs, PREFILL_SHAPES, _PREFILL),
    **_jobs("cpu-decode", _decode_inputs, DECODE_SHAPES, _DECODE),
    **_jobs("cpu-training", _inputs, TRAINING_SHAPES, _TRAINING),
}
