"""The jobs of the gated delta rule's forward forms."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from deltaflux import chunk_gated_delta_rule, decode_gated_delta_rule, recurrent_gated_delta_rule
from deltaflux.bench import peers
from deltaflux.bench.accuracy import result_error
from deltaflux.bench.inputs import (
    GATES,
    RAGGED,
    Shape,
    exact_result,
    make_decode_inputs,
    make_dense_inputs,
    make_inputs,
)
from deltaflux.bench.job import Inputs, Job, Problems

PREFILL_SHAPES = (
    Shape(16, 32, (256,)),
    Shape(16, 32, (2048,)),
    Shape(16, 32, (8192,)),
    Shape(16, 32, RAGGED),
    Shape(16, 32, (4096,) * 8),
    Shape(16, 16, (8192,)),
    Shape(16, 48, (16384,)),
    Shape(2, 8, (2048,)),
    Shape(2, 8, (32768,)),
    Shape(30, 30, (8192,), keys=96, values=192),
    Shape(16, 32, (8192,), keys=64, values=64),
    Shape(16, 32, (8192,), keys=64, values=128),
    Shape(8, 16, (8192,), keys=128, values=256),
    Shape(6, 6, (8192,), keys=256, values=512),
)


def _prefill_problems(gpu: bool) -> Problems:
    shapes = PREFILL_SHAPES if gpu else PREFILL_SHAPES[:2]
    return {f"{shape} {gates}": partial(make_inputs, shape, gates) for shape in shapes for gates in GATES}


def _rule_checker(inputs: Inputs) -> Callable[[Any], float]:
    exact = exact_result(inputs)
    return lambda result: result_error((result[0].view(exact[0].shape), result[1]), exact)


def _recurrent_problems(gpu: bool) -> Problems:
    sizes = ((1, 2), (1, 8), (1, 64), (16, 4), (16, 64), (128, 16)) if gpu else ((1, 8),)
    shapes = [Shape(16, 32, (tokens,) * batch) for batch, tokens in sizes]
    layouts = ("v-first", "k-first")
    return {f"{shape} {layout}": partial(make_dense_inputs, shape, layout) for shape in shapes for layout in layouts}


def _decode_problems(gpu: bool) -> Problems:
    shapes = [Shape(16, 32, (1,) * batch) for batch in ((1, 16, 256) if gpu else (1,))]
    problems = [(shape, layout) for shape in shapes for layout in ("v-first", "k-first", "pool")]
    problems += [(Shape(30, 30, (1,) * 64, keys=96, values=192), "k-first")] if gpu else []
    return {f"{shape} {layout}": partial(make_decode_inputs, shape, layout) for shape, layout in problems}


def _decode_checker(inputs: Inputs) -> Callable[[Any], float]:
    others = {name: x for name, x in inputs.items() if name not in ("state", "state_indices")}
    slots = inputs.get("state_indices", slice(None))
    exact = exact_result({**others, "initial_state": inputs["state"][slots], "output_final_state": True})

    def error(result: Any) -> float:
        o, state = (result, inputs["state"]) if isinstance(result, Tensor) else result
        return result_error((o, state[slots]), exact)

    return error


JOBS = {
    "prefill": Job(
        chunk_gated_delta_rule,
        _prefill_problems,
        {"fla": peers.fla_prefill, "flash_qla": peers.flash_qla_prefill, "flashinfer": peers.flashinfer_prefill},
        _rule_checker,
        shares_check=True,
    ),
    "recurrent": Job(recurrent_gated_delta_rule, _recurrent_problems, {"fla": peers.fla_recurrent}, _rule_checker),
    "decode": Job(
        decode_gated_delta_rule,
        _decode_problems,
        {"fla": peers.fla_decode, "flashinfer": peers.flashinfer_decode},
        _decode_checker,
    ),
}
