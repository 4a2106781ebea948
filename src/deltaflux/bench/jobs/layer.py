"""The jobs of a Qwen3.5 layer of transformers: patched, and as it is on each peer's kernels.

A problem named "core" leaves the projections out: their results are made beforehand. The difference from "whole" is
their time. On a GPU the peers also get FLA's convolution and gated norm, which transformers alone does not give them.
"""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from deltaflux.bench import peers
from deltaflux.bench.accuracy import worst_error
from deltaflux.bench.job import Inputs, Job, Problems
from deltaflux.bench.timing import Call
from deltaflux.integrations.transformers.patching import replacements

SIZES = {
    "hidden_size": 4096,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
"""Of Qwen3.5-9B."""

_GPU_SHAPES = {
    "prefill": ((1, 256), (1, 2048), (1, 8192), (8, 4096)),
    "training": ((1, 2048), (1, 8192), (8, 4096)),
    "decode": ((1, 1), (16, 1), (256, 1)),
}
# Against float32, through several operations that each round their result, and with gradients.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 2e-2}
_MODELING = "transformers.models.qwen3_5.modeling_qwen3_5"
_FUNCTIONS = "torch_chunk_gated_delta_rule torch_recurrent_gated_delta_rule causal_conv1d_fn causal_conv1d_update"


def _use_peer(module: Any, library: str) -> None:
    rule = peers._fla()
    conv, norm = map(importlib.import_module, ("fla.modules.convolution", "fla.modules.norm.fused_norm_gate"))
    chunked = rule if library == "fla" else importlib.import_module(library)
    module.torch_chunk_gated_delta_rule = chunked.chunk_gated_delta_rule
    module.torch_recurrent_gated_delta_rule = rule.fused_recurrent_gated_delta_rule
    module.causal_conv1d_fn = lambda x, weight, bias, activation: (
        conv.causal_conv1d(x.mT, weight, bias, activation=activation)[0].mT
    )
    module.causal_conv1d_update = lambda x, state, weight, bias, activation: (
        conv.causal_conv1d_update(x.mT, state, None, weight, bias, activation)[0].mT
    )
    module.Qwen3_5RMSNormGated.forward = lambda self, x, gate: norm.rms_norm_gated(
        x, gate, self.weight, None, eps=self.variance_epsilon
    )


@functools.cache
def _modeling(library: str) -> ModuleType:
    """A private copy of the modeling module for each library, so that none of them changes the process's models."""
    spec: Any = importlib.import_module(_MODELING).__spec__
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if library == "deltaflux":
        for cls, forward in replacements(module, "qwen3_5").items():
            cls.forward = forward
    elif library == "transformers":  # Its PyTorch code, whatever else is installed.
        vars(module).update({name: inspect.unwrap(getattr(module, name)) for name in _FUNCTIONS.split()})
    else:
        _use_peer(module, library)
    return module


def _empty_layer(library: str) -> tuple[Any, Any]:
    """A layer without weights, and a cache for it."""
    module = _modeling(library)
    config = module.Qwen3_5TextConfig(**SIZES, num_hidden_layers=1, layer_types=["linear_attention"])
    with torch.device("meta"):
        layer = module.Qwen3_5GatedDeltaNet(config, 0)
    return layer, module.DynamicCache(config=config)


def _inputs(mode: str, batch: int, tokens: int, whole: bool, dtype: torch.dtype, device: torch.device) -> Inputs:
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    layer, _ = _empty_layer("transformers")
    heads, hidden = layer.num_v_heads, layer.hidden_size
    weights = {name: random(x.shape) * x.shape[-1] ** -0.5 for name, x in layer.state_dict().items()}
    weights |= {"A_log": torch.logspace(-12, -1, heads, base=2, device=device).log()}
    weights["norm.weight"] += 1
    inputs: Inputs = {"x": random(batch, tokens, hidden).to(dtype), "mode": mode, "whole": whole}
    inputs["weights"] = {name: x.to(dtype) for name, x in weights.items()}
    if mode == "training":
        inputs["upstream"] = random(batch, tokens, hidden if whole else layer.value_dim).to(dtype)
    if mode == "decode":
        inputs["past"] = random(batch, layer.conv_dim, layer.conv_kernel_size).to(dtype)
        inputs["state"] = random(batch, heads, layer.head_k_dim, layer.head_v_dim) / 8
    return inputs


def _problems(mode: str, gpu: bool) -> Problems:
    if importlib.util.find_spec("transformers") is None:
        return {}
    shapes = _GPU_SHAPES[mode] if gpu else ((1, 1 if mode == "decode" else 256),)
    return {
        f"{batch}x{tokens} {part}": partial(_inputs, mode, batch, tokens, part == "whole")
        for batch, tokens in shapes
        for part in ("core", "whole")
    }


class _Result(nn.Module):
    """Stands for a projection whose result is known."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.results = [result.detach().requires_grad_()]

    def forward(self, x: Tensor) -> Tensor:
        return self.results[0]


def _call_layer(layer: nn.Module, x: Tensor, cache: Any, backend: str | None = None) -> Tensor:
    if backend is not None:
        raise ValueError("a patched layer chooses its own back ends")
    return layer(x, cache)  # type: ignore[no-any-return]


def _bind(function: Callable[..., Tensor], inputs: Inputs, library: str = "deltaflux") -> Call:
    """The call returns the output, and in training also the gradients of the input and of every weight."""
    (layer, cache), x, mode = _empty_layer(library), inputs["x"].detach(), inputs["mode"]
    layer.load_state_dict(inputs["weights"], assign=True)
    if inputs["whole"]:
        leaves = [x.requires_grad_()]
    else:
        known = {name: _Result(child(x)) for name, child in layer.named_children() if name.startswith("in_proj")}
        for name, child in (*known.items(), ("out_proj", nn.Identity())):
            setattr(layer, name, child)
        leaves = [child.results[0] for child in known.values()]
    leaves += layer.parameters()

    def train() -> Sequence[Tensor]:
        y = function(layer, x, None)
        return y.detach(), *torch.autograd.grad(y, leaves, inputs["upstream"])

    def infer() -> Sequence[Tensor]:
        cache.layers[0].has_previous_state[0] = mode == "decode"
        with torch.no_grad():
            return (function(layer, x, cache),)

    if mode == "decode":
        cache.update_conv_state(inputs["past"], 0)
        cache.update_recurrent_state(inputs["state"], 0)
    return train if mode == "training" else infer


def _checker(inputs: Inputs) -> Callable[[Any], float]:
    wide = {name: x.float() for name, x in inputs.items() if isinstance(x, Tensor)}
    weights = {name: x.float() for name, x in inputs["weights"].items()}
    exact: Any = _bind(_call_layer, inputs | wide | {"weights": weights}, "transformers")()
    return partial(worst_error, expected=exact)


JOBS = {
    f"layer-{mode}": Job(
        _call_layer,
        partial(_problems, mode),
        {
            library: partial(_bind, _call_layer, library=library)
            for library in ("fla", "flash_qla", "transformers")
            if (library, mode) != ("flash_qla", "decode")  # It has no recurrent form.
        },
        _checker,
        _bind,
        _TOLERANCE,
        shares_check=True,
    )
    for mode in _GPU_SHAPES
}
