"""The jobs of the causal convolution."""

import importlib
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, silu

from deltaflux import causal_conv1d, causal_conv1d_update
from deltaflux.bench.accuracy import worst_error
from deltaflux.bench.job import Inputs, Job, Problems, with_keywords
from deltaflux.bench.pointwise import forward_and_training
from deltaflux.ops.causal_conv import reference

_WIDTH = 4
_RAGGED = (3011, 17, 1290, 640, 2203, 1, 777, 253)


def _inputs(lengths: tuple[int, ...], channels: int, layout: str, dtype: torch.dtype, device: torch.device) -> Inputs:
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=dtype)
    rows = (1, sum(lengths)) if layout == "packed" else (len(lengths), lengths[0])
    x = random(*rows, channels * 3 // 2)[..., :channels] if layout == "slice" else random(*rows, channels)
    inputs = {"x": x.mT.contiguous().mT if layout == "transposed" else x, "weight": random(channels, _WIDTH) / 2}
    if layout == "packed":
        inputs["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return inputs | {"activation": "silu"}


def _problems(gpu: bool) -> Problems:
    sizes: list[tuple[tuple[int, ...], int, str]] = [((256,), 8192, "dense"), ((2048,), 8192, "dense")]
    if gpu:
        sizes += [((8192,), 8192, layout) for layout in ("dense", "slice", "transposed")]
        sizes += [(_RAGGED, 8192, "packed"), ((4096,) * 8, 8192, "dense"), ((8192,), 11520, "dense")]
    return {
        f"{len(lengths)}x{sum(lengths) // len(lengths)} {channels} {layout}": partial(
            _inputs, lengths, channels, layout
        )
        for lengths, channels, layout in sizes
    }


def _fla() -> Any:
    return importlib.import_module("fla.modules.causal_conv1d")


def _fla_conv(**inputs: Any) -> Any:
    return _fla().causal_conv1d(**inputs)


def _plain_conv(x: Tensor, weight: Tensor, activation: str, cu_seqlens: Tensor | None = None) -> Tensor:
    if cu_seqlens is not None:
        raise NotImplementedError("it knows no packed sequences")
    return silu(conv1d(x.mT, weight[:, None], padding=_WIDTH - 1, groups=len(weight))[..., : x.shape[1]]).mT


def _update_inputs(batch: int, pool: bool, dtype: torch.dtype, device: torch.device) -> Inputs:
    """A pool is laid out as vLLM's: the last W - 1 inputs, with dense channels."""
    inputs = _inputs((1 + _WIDTH,) * batch, 8192, "dense", dtype, device)
    x, state = inputs["x"][:, 0].contiguous(), inputs["x"][:, 1:]
    if not pool:
        return inputs | {"x": x, "state": state.mT.contiguous()}
    slots = torch.randperm(batch, generator=torch.Generator().manual_seed(0)).to(device, torch.int32)
    return inputs | {"x": x, "state": state[:, 1:].contiguous().mT, "state_indices": slots}


def _update_problems(gpu: bool) -> Problems:
    return {
        f"{batch} 8192 {'pool' if pool else 'dense'}": partial(_update_inputs, batch, pool)
        for batch in ((1, 16, 256, 2048) if gpu else (1, 16))
        for pool in (False, True)
    }


def _update_checker(inputs: Inputs) -> Callable[[Any], float]:
    slots, x = inputs.get("state_indices", slice(None)), inputs["x"][:, None]
    y, state = reference.causal_conv1d(
        x, inputs["weight"], activation="silu", initial_state=inputs["state"][slots], output_final_state=True
    )
    return lambda result: worst_error((result, inputs["state"][slots]), (y[:, 0], state))


def _fla_update(x: Tensor, state: Tensor, weight: Tensor, activation: str) -> Any:
    return _fla().causal_conv1d_update(x, state, weight=weight, activation=activation)[0]


def _plain_update(x: Tensor, state: Tensor, weight: Tensor, activation: str) -> Tensor:
    state.copy_(torch.cat([state[..., 1:], x[..., None]], 2))
    return silu((state * weight).sum(2))


def _without_pool(function: Callable[..., Any], inputs: Inputs) -> Callable[[], Any]:
    if "state_indices" in inputs:
        raise NotImplementedError("it has no state pools")
    return with_keywords(function, inputs)


_PEERS: dict[str, Callable[..., Any]] = {"fla": _fla_conv, "pytorch": _plain_conv}
JOBS = forward_and_training("conv", causal_conv1d, reference.causal_conv1d, _PEERS, _problems) | {
    "conv-update": Job(
        causal_conv1d_update,
        _update_problems,
        {"fla": partial(_without_pool, _fla_update), "pytorch": partial(_without_pool, _plain_update)},
        _update_checker,
    ),
}
