"""Random inputs of the gated delta rule at model sizes, and their exact results."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from deltaflux.bench.job import Inputs
from deltaflux.ops.delta_rule.api import chunk_gated_delta_rule

Result = tuple[Tensor, Tensor | None]

GATES = ("mixed", "slow", "raw")
"""mixed: heads forget over 2 to 4,096 tokens. slow: g near -1e-5. raw: mixed, with gates and norms left to the call."""
RAGGED = (3011, 17, 1290, 640, 2203, 1, 777, 253)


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


def make_dense_inputs(shape: Shape, layout: str, dtype: torch.dtype, device: torch.device) -> Inputs:
    """Raw inputs with a row of the batch for each sequence."""
    inputs = make_inputs(shape, "raw", dtype, device)
    inputs |= {name: inputs[name][0].unflatten(0, (len(shape.lengths), -1)) for name in ("q", "k", "v", "g", "beta")}
    del inputs["cu_seqlens"]
    if layout == "k-first":
        inputs |= {"initial_state": inputs["initial_state"].mT.contiguous(), "state_v_first": False}
    return inputs


def make_decode_inputs(shape: Shape, layout: str, dtype: torch.dtype, device: torch.device) -> Inputs:
    """The layout is "v-first", "k-first", or "pool" for a v-first state whose slots are in reverse."""
    inputs = make_dense_inputs(shape, layout, dtype, device)
    inputs["state"] = inputs.pop("initial_state")
    del inputs["output_final_state"]
    if layout == "pool":
        inputs["state_indices"] = torch.arange(len(shape.lengths), device=device, dtype=torch.int32).flip(0)
    return inputs


def exact_result(inputs: Inputs) -> Result:
    """The result in float64, from the `torch` back end."""
    widened = {name: inputs[name].double() for name in "qkv"}
    return chunk_gated_delta_rule(**{**inputs, **widened})
