"""The prefill job: its shapes, inputs, and how each library is called on them."""

import importlib
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.api import chunk_gated_delta_rule

Result = tuple[Tensor, Tensor | None]
Inputs = dict[str, Any]

GATES = ("mixed", "slow", "raw")
"""mixed: heads forget over 2 to 4,096 tokens. slow: g near -1e-5. raw: mixed, with gates and norms left to the call."""


class Shape(NamedTuple):
    key_heads: int
    heads: int
    lengths: tuple[int, ...]
    keys: int = 128
    values: int = 128

    def __str__(self) -> str:
        equal = len(set(self.lengths)) == 1
        tokens = f"{len(self.lengths)}x{self.lengths[0]}" if equal else "ragged"
        sizes = "" if self.keys == self.values == 128 else f" K={self.keys} V={self.values}"
        return f"{self.key_heads}/{self.heads} {tokens}{sizes}"


GPU_SHAPES = (
    Shape(16, 32, (256,)),
    Shape(16, 32, (2048,)),
    Shape(16, 32, (8192,)),
    Shape(16, 32, (3011, 17, 1290, 640, 2203, 1, 777, 253)),
    Shape(16, 32, (4096,) * 8),
    Shape(16, 16, (8192,)),
    Shape(16, 48, (16384,)),
    Shape(2, 8, (2048,)),
    Shape(2, 8, (32768,)),
    Shape(30, 30, (8192,), keys=96, values=192),
)
CPU_SHAPES = GPU_SHAPES[:2]


def make_inputs(shape: Shape, gates: str, dtype: torch.dtype, device: torch.device) -> Inputs:
    """Keyword arguments of `chunk_gated_delta_rule`: packed sequences with float32 initial and final states."""
    generator = torch.Generator(device).manual_seed(0)
    random = partial(torch.randn, generator=generator, device=device)
    tokens = sum(shape.lengths)
    q, k = (random(1, tokens, shape.key_heads, shape.keys) for _ in "qk")
    a, b = (random(1, tokens, shape.heads) for _ in "ab")
    rates = torch.logspace(-12, -1, shape.heads, base=2, device=device)
    inputs: Inputs = {
        "v": random(1, tokens, shape.heads, shape.values).to(dtype),
        "initial_state": random(len(shape.lengths), shape.heads, shape.values, shape.keys),
        "cu_seqlens": torch.tensor([0, *shape.lengths], device=device).cumsum(0, dtype=torch.int32),
        "output_final_state": True,
        "state_v_first": True,
    }
    if gates == "raw":
        inputs.update(use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True)
        inputs.update(g=a.to(dtype), beta=b.to(dtype), A_log=rates.log(), dt_bias=random(shape.heads) / 4)
    else:
        q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
        inputs.update(g=-(rates if gates == "mixed" else 1e-5) * torch.nn.functional.softplus(a), beta=b.sigmoid())
    return {"q": q.to(dtype), "k": k.to(dtype), **inputs}


def exact_result(inputs: Inputs) -> Result:
    """The result in float64, from the `torch` back end."""
    widened = {name: inputs[name].double() for name in "qkv"}
    return chunk_gated_delta_rule(**{**inputs, **widened})


def _fla(inputs: Inputs) -> Callable[[], Result]:
    os.environ["FLA_FLASH_QLA"] = "0"  # Or FLA hands its calls to FlashQLA.
    function = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    return partial(function, **{**inputs, "cu_seqlens": inputs["cu_seqlens"].long()})


def _require_plain(inputs: Inputs) -> None:
    if "A_log" in inputs:
        raise NotImplementedError("it takes no raw gates")
    if inputs["k"].shape[3] != 128 or inputs["v"].shape[3] != 128 or inputs["v"].element_size() != 2:
        raise NotImplementedError("it takes only 16-bit inputs with K = V = 128")


def _flash_qla(inputs: Inputs) -> Callable[[], Result]:
    _require_plain(inputs)
    return partial(importlib.import_module("flash_qla").chunk_gated_delta_rule, **inputs)


def _flashinfer(inputs: Inputs) -> Callable[[], Result]:
    """Its linear gates and its bound on the longest sequence are prepared outside the timed call."""
    _require_plain(inputs)
    function = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    tensors = (inputs["q"][0], inputs["k"][0], inputs["v"][0], inputs["g"][0].exp(), inputs["beta"][0])
    options = {name: inputs[name] for name in ("initial_state", "output_final_state", "cu_seqlens")}
    longest = int(inputs["cu_seqlens"].diff().max())

    def call() -> Result:
        o, final_state = function(*tensors, **options, max_seqlen=longest)
        return o[None], final_state

    return call


PEERS: dict[str, Callable[[Inputs], Callable[[], Result]]] = {
    "fla": _fla,
    "flash_qla": _flash_qla,
    "flashinfer": _flashinfer,
}
"""By the name of the package. Each binds inputs to a call, or raises."""
