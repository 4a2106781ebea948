"""The jobs of the stages, beside FLA's. Its G is in base 2, which is prepared outside the timed call."""

import importlib
import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux.bench.accuracy import TOLERANCE, relative_error, worst
from deltaflux.bench.inputs import RAGGED, Shape, make_inputs
from deltaflux.bench.job import Inputs, Job, Problems
from deltaflux.bench.timing import Call
from deltaflux.ops.stages import api, reference

_MODEL_SHAPES = (
    Shape(16, 32, (8192,)),
    Shape(16, 16, (2048,) * 4),
    Shape(30, 30, (8192,), 96, 192),
    Shape(16, 32, RAGGED),
)
_STATE_SIZES = (  # B, T, H, and K = V
    (1, 64, 1, 64),
    (2, 512, 3, 64),
    (2, 1024, 3, 64),
    (3, 1024, 4, 100),
    (4, 1024, 4, 128),
    (2, 1536, 4, 128),
    (4, 2048, 8, 64),
)
_STATE_SHAPES = tuple(Shape(h, h, (t,) * b, k, k) for b, t, h, k in _STATE_SIZES)
_CPU_SHAPE = Shape(4, 8, (512,))


def _stage_inputs(function: Callable[..., Any], shape: Shape, dtype: torch.dtype, device: torch.device) -> Inputs:
    """The arguments of a stage, from those before it. Equal sequences are a dense batch, and states start at zero."""
    x = make_inputs(shape, "mixed", dtype, device)
    del x["initial_state"], x["output_final_state"]
    if len(set(shape.lengths)) == 1:
        x = {name: x[name][0].unflatten(0, (len(shape.lengths), -1)) for name in ("q", "k", "v", "g", "beta")}
    options: Inputs = {"cu_seqlens": x.get("cu_seqlens"), "backend": "torch"}
    x["G"] = api.chunk_cumsum(x["g"], **options)
    x["A"] = api.chunk_kkt(x["k"], x["beta"], x["G"], **options)
    x["A_inv"] = api.solve_tril(x["A"], output_dtype=dtype, **options)
    x["w"], x["u"] = api.chunk_w_u(x["k"], x["v"], x["beta"], x["A_inv"], x["G"], **options)
    x["h"], x["v_new"] = api.chunk_fwd_h(x["k"], x["w"], x["u"], x["G"], **options)
    return {name: x[name] for name in inspect.signature(function).parameters if name in x}


def _problems(function: Callable[..., Any], shapes: Sequence[Shape], gpu: bool) -> Problems:
    return {str(shape): partial(_stage_inputs, function, shape) for shape in (shapes if gpu else (_CPU_SHAPE,))}


def _triangles(tokens: int, heads: int, size: int, dtype: torch.dtype, device: torch.device) -> Inputs:
    A = torch.randn(tokens // size, heads, size, size, generator=torch.Generator(device).manual_seed(0), device=device)
    return {"A": (A.tril(-1) / size).transpose(1, 2).reshape(1, tokens, heads, size).to(dtype)}


def _solve_problems(gpu: bool) -> Problems:
    tokens, heads = (8192, 32) if gpu else (512, 8)
    return {f"{heads} 1x{tokens} C={size}": partial(_triangles, tokens, heads, size) for size in (16, 32, 64)}


def _checker(definition: Callable[..., Any], inputs: Inputs) -> Callable[[Any], float]:
    exact = definition(**inputs)

    def error_of(result: Any) -> float:
        pairs = [(result, exact)] if isinstance(exact, Tensor) else zip(result, exact, strict=False)
        return worst(relative_error(a, e, head_axis=2) for a, e in pairs)

    return error_of


def _fla(module: str, function: str, inputs: Inputs) -> Call:
    names = {"A_inv": "A", "v_new": "v", "G": "g"}
    x = {names.get(name, name): value for name, value in inputs.items()}
    if "g" in x:
        x["g"] = x["g"] / math.log(2)
    if "cu_seqlens" in x:
        x["cu_seqlens"] = x["cu_seqlens"].long()
        if "h" in x:  # FLA's has no unused entries.
            offsets = x["cu_seqlens"].tolist()
            firsts = [(n, first) for n, end in enumerate(offsets[1:]) for first in range(offsets[n], end, 64)]
            x["h"] = x["h"][:, [first // 64 + n for n, first in firsts]]
    return partial(getattr(importlib.import_module(f"fla.ops.{module}"), function), **x)


def _with_tf32(function: Callable[..., Any], inputs: Inputs) -> Call:
    def call() -> Any:
        matmul = torch.backends.cuda.matmul
        before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
        try:
            return function(**inputs)
        finally:
            matmul.fp32_precision = before

    return call


def _job(name: str, module: str, peer: str, shapes: Sequence[Shape] = _MODEL_SHAPES) -> Job:
    function, checker = getattr(api, name), partial(_checker, getattr(reference, name))
    return Job(function, partial(_problems, function, shapes), {"fla": partial(_fla, module, peer)}, checker)


_STATES = partial(_job, "chunk_fwd_h", "common.chunk_delta_h", "chunk_gated_delta_rule_fwd_h")
_FLOAT32_STATES = _STATES(_STATE_SHAPES)._replace(dtype=torch.float32)

JOBS = {
    "solve_tril": _job("solve_tril", "utils", "solve_tril")._replace(problems=_solve_problems, dtype=torch.float32),
    "chunk_fwd_h": _FLOAT32_STATES,
    "chunk_fwd_h_tf32": _FLOAT32_STATES._replace(
        bind=_with_tf32, tolerance={**TOLERANCE, torch.float32: TOLERANCE[torch.float16]}
    ),
    "chunk_fwd_h_model": _STATES(_MODEL_SHAPES[:3]),
    "chunk_kkt": _job("chunk_kkt", "common.chunk_scaled_dot_kkt", "chunk_scaled_dot_kkt_fwd"),
    "chunk_w_u": _job("chunk_w_u", "gated_delta_rule.wy_fast", "recompute_w_u_fwd"),
    "chunk_fwd_o": _job("chunk_fwd_o", "common.chunk_o", "chunk_fwd_o"),
}
