"""Replace the `forward` of three classes in each family of models: the layer, its norm, and the text model."""

import gc
import importlib
import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from deltaflux.integrations.transformers import layer, packing

Forward = Callable[..., Any]


class _Family(NamedTuple):
    prefix: str  # Of the layer's class and the norm's.
    text_model: str
    project: layer.Project


FAMILIES = {
    "qwen3_next": _Family("Qwen3Next", "Qwen3NextModel", layer.project_qwen3_next),
    "qwen3_5": _Family("Qwen3_5", "Qwen3_5TextModel", layer.project_qwen3_5),
    "qwen3_5_moe": _Family("Qwen3_5Moe", "Qwen3_5MoeTextModel", layer.project_qwen3_5),
    "qwen4_exp": _Family("Qwen4ExpText", "Qwen4ExpTextModel", layer.project_qwen3_5),
    "qwen4": _Family("Qwen4Text", "Qwen4TextModel", layer.project_qwen3_5),
    "qwen4_moe": _Family("Qwen4MoeText", "Qwen4MoeTextModel", layer.project_qwen3_5),
    "lara_mini": _Family("LaraMini", "LaraMiniModel", layer.project_qwen3_5),
    "olmo_hybrid": _Family("OlmoHybrid", "OlmoHybridModel", layer.project_olmo),
}

# What a `forward` may use of its module. Anything else is a part that the replacement would leave out.
_LAYER_PARTS = """A_log dt_bias conv1d conv_kernel_size activation layer_idx key_dim value_dim head_k_dim head_v_dim
    num_k_heads num_v_heads norm out_proj in_proj_qkv in_proj_z in_proj_a in_proj_b in_proj_qkvz in_proj_ba
    fix_query_key_value_ordering q_proj k_proj v_proj a_proj b_proj g_proj o_proj o_norm allow_neg_eigval"""
_NORM_PARTS = "weight variance_epsilon activation"

_originals: dict[Any, Forward] = {}


def _refusal(reason: str) -> RuntimeError:
    version = importlib.import_module("transformers").__version__
    return RuntimeError(f"deltaflux cannot patch transformers {version}: {reason}. It knows versions 5.17 to 5.27.")


def _known_class(module: ModuleType, name: str, parameters: str, parts: str | None) -> Any:
    """A class whose own `forward` has parameters that match the pattern, and uses no other parts."""
    if (cls := getattr(module, name, None)) is None:
        raise _refusal(f"{module.__name__} has no class {name}")
    forward = _originals.get(cls, cls.forward)
    if not re.fullmatch(f"self, {parameters}", found := ", ".join(inspect.signature(forward).parameters)):
        raise _refusal(f"{name}.forward takes {found}")
    if parts and (new := set(re.findall(r"\bself\.(\w+)", inspect.getsource(forward))) - set(parts.split())):
        raise _refusal(f"{name}.forward uses {', '.join(sorted(new))}")
    return cls


def replacements(module: ModuleType, model_type: str) -> dict[Any, Forward]:
    """The new `forward` of each class of a family's modeling module."""
    prefix, text_model, project = FAMILIES[model_type]
    call = "hidden_states, cache(_params)?, attention_mask, kwargs"
    mixer = _known_class(module, f"{prefix}GatedDeltaNet", call, _LAYER_PARTS)
    norm = _known_class(module, f"{prefix}RMSNormGated", "hidden_states, gate", _NORM_PARTS)
    model = _known_class(module, text_model, "input_ids, attention_mask, position_ids, (cache|past_key_values).*", None)
    # The convolution's module is never called, so an offloaded weight has to be fetched by hand.
    with_weights = importlib.import_module("transformers.integrations.accelerate").force_accelerate_hooks("conv1d")
    return {
        mixer: with_weights(layer.make_forward(project)),
        norm: layer.norm_forward,
        model: packing.with_boundaries(_originals.get(model, model.forward)),
    }


def _install(forwards: Mapping[Any, Forward]) -> None:
    """A device map or `kernelize` leaves the class's `forward` bound to each module. Those copies are renewed too."""
    for method in gc.get_referrers(*[cls.forward for cls in forwards]):
        if type(method) is MethodType and type(module := method.__self__) in forwards:
            for name in [name for name, value in vars(module).items() if value is method]:
                setattr(module, name, MethodType(forwards[type(module)], module))
    for cls, forward in forwards.items():
        cls.forward = forward


def patch(*model_types: str) -> None:
    """Make the Gated DeltaNet layers of every model in this process, loaded already or later, run on deltaflux.

    Args:
        model_types: the families to patch, such as "qwen3_5". By default, all that transformers has.

    Raises:
        RuntimeError: if transformers is too old, or has a layer that deltaflux does not know. Nothing is then changed.
    """
    for name in model_types:
        if not isinstance(name, str) or name not in FAMILIES:
            got = repr(name) if isinstance(name, str) else type(name).__name__
            raise ValueError(f"model_types must be among {', '.join(FAMILIES)}, or left out for all, got {got}")
    version = tuple(map(int, importlib.import_module("transformers").__version__.split(".")[:2]))
    if not (5, 17) <= version < (6,):
        raise _refusal("its layers and caches are different")
    forwards: dict[Any, Forward] = {}
    for name in model_types or FAMILIES:
        if importlib.util.find_spec(f"transformers.models.{name}"):
            forwards |= replacements(importlib.import_module(f"transformers.models.{name}.modeling_{name}"), name)
        elif model_types:
            raise _refusal(f"it has no model {name}")
    for cls in forwards:
        _originals.setdefault(cls, cls.forward)
    _install(forwards)


def unpatch() -> None:
    """Undo `patch`."""
    _install(_originals)
    _originals.clear()
