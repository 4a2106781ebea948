"""The `forward` of transformers' Gated DeltaNet layers, on their own weights and caches.

Tensors stay [B, T, channels] as the projections made them, and the kernels take raw gates and grouped heads. A layer's
entry in the cache has a state [B, HV, K, V] and the convolution's last inputs [B, D, W].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.integrations.transformers.packing import OFFSETS, document_offsets
from deltaflux.ops.causal_conv.api import causal_conv1d, causal_conv1d_update
from deltaflux.ops.causal_conv.split import causal_conv1d_split
from deltaflux.ops.delta_rule.api import chunk_gated_delta_rule, decode_gated_delta_rule
from deltaflux.ops.gated_rms_norm.api import gated_rms_norm
from deltaflux.runtime.dispatch import needs_gradients


class Projections(NamedTuple):
    """A layer as the families have it in common."""

    qkv: Sequence[Tensor]  # [B, T, D], whole or in its three parts.
    gate: Tensor  # [B, T, HV V]
    a: Tensor
    b: Tensor
    allow_neg_eigval: bool
    norm: Callable[[Tensor, Tensor], Tensor]
    output: Callable[[Tensor], Tensor]


Project = Callable[[Any, Tensor], Projections]


def project_qwen3_5(layer: Any, x: Tensor) -> Projections:
    qkv, gate, a, b = layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_a(x), layer.in_proj_b(x)
    return Projections((qkv,), gate, a, b, False, layer.norm, layer.out_proj)


def project_qwen3_next(layer: Any, x: Tensor) -> Projections:
    """Its projections are grouped by key head, so each part is copied once."""
    q, k, v, gate, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    qkv = (q.flatten(2), k.flatten(2), v.flatten(2))
    return Projections(qkv, gate.flatten(2), a, b, False, layer.norm, layer.out_proj)


def project_olmo(layer: Any, x: Tensor) -> Projections:
    qkv, gate = (layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)), layer.g_proj(x)
    return Projections(qkv, gate, layer.a_proj(x), layer.b_proj(x), layer.allow_neg_eigval, layer.o_norm, layer.o_proj)


def norm_forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return gated_rms_norm(hidden_states, gate, self.weight, eps=self.variance_epsilon, activation=self.activation)


def make_forward(project: Project) -> Callable[..., Tensor]:
    def forward(
        self: Any,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        *,
        cache_params: Any = None,  # The older name of `cache`.
        **kwargs: Any,
    ) -> Tensor:
        if attention_mask is not None:  # As in transformers, padding is a token of zeros.
            hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        cache = cache_params if cache is None else cache
        entry = None if cache is None else cache.layers[self.layer_idx]
        x, offsets = project(self, hidden_states), _offsets(kwargs, hidden_states)
        continues, records = (False, False) if entry is None else (entry.has_previous_state[0], entry.record_past)
        if offsets is not None and (continues or records):
            raise ValueError("packed documents cannot continue a cache, or use one that records its past")
        if continues and not records and hidden_states.shape[1] == 1 and not torch.is_grad_enabled():
            o = _step(self, x, entry)
        else:
            o = _run(self, x, cache, offsets)
        gate = torch.unflatten(x.gate, 2, (-1, self.head_v_dim))
        return x.output(x.norm(o.view(gate.shape), gate).flatten(2))

    return forward


def _offsets(kwargs: dict[str, Any], x: Tensor) -> Tensor | None:
    if (offsets := kwargs.get("cu_seq_lens_q")) is not None:
        if x.shape[0] != 1:
            raise ValueError(f"cu_seq_lens_q describes documents packed into B = 1, got B = {x.shape[0]}")
        return offsets  # type: ignore[no-any-return]
    if OFFSETS in kwargs or kwargs.get("seq_idx") is None:
        return kwargs.get(OFFSETS)
    return document_offsets(kwargs["seq_idx"].diff() != 0)  # A layer that is called on its own.


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat([*parts], dim=2)


def _heads(layer: Any, parts: Sequence[Tensor]) -> Sequence[Tensor]:
    """q, k and v as views."""
    key_heads, keys, values = layer.num_k_heads, layer.head_k_dim, layer.head_v_dim
    if len(parts) == 1 and keys == values:
        return torch.unflatten(parts[0], 2, (-1, keys)).split_with_sizes((key_heads, key_heads, layer.num_v_heads), 2)
    if len(parts) == 1:
        parts = parts[0].split_with_sizes((layer.key_dim, layer.key_dim, layer.value_dim), 2)
    return [torch.unflatten(x, 2, (-1, size)) for x, size in zip(parts, (keys, keys, values), strict=True)]


def _rule_options(layer: Any, x: Projections) -> dict[str, Any]:
    return {
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "A_log": layer.A_log,
        "dt_bias": layer.dt_bias,
        "use_beta_sigmoid_in_kernel": True,
        "allow_neg_eigval": x.allow_neg_eigval,
    }


def _count(entry: Any, tokens: int) -> None:
    """Newer caches count the tokens that `update_conv_state` sees, and have to be told of others."""
    if tokens and hasattr(entry, "cumulative_length_linear"):
        entry.cumulative_length_linear.add_(tokens)


def _step(layer: Any, x: Projections, entry: Any) -> Tensor:
    """One token, with both states updated where they are."""
    conv, inputs, state = layer.conv1d, entry.conv_states[0], entry.recurrent_states[0]
    y = causal_conv1d_update(_joined(x.qkv), inputs, conv.weight.squeeze(1), conv.bias, activation=layer.activation)
    q, k, v = _heads(layer, (y,))
    o = decode_gated_delta_rule(q, k, v, x.a, x.b, state, **_rule_options(layer, x))
    _count(entry, 1)
    return o


def _convolve(layer: Any, parts: Sequence[Tensor], past: Tensor | None, offsets: Tensor | None) -> Sequence[Tensor]:
    """Each part on its own channels, which saves joining them. In training, a whole projection comes back in parts."""
    sizes, weights, biases = [x.shape[2] for x in parts], layer.conv1d.weight.squeeze(1), layer.conv1d.bias
    options = {"activation": layer.activation, "cu_seqlens": offsets}
    if len(parts) == 1 and past is None and needs_gradients((parts[0], weights)):
        return causal_conv1d_split(parts[0], weights, biases, layer.key_dim, **options)

    def split(x: Tensor | None, axis: int) -> Sequence[Any]:
        return [x] * len(parts) if x is None or len(parts) == 1 else x.split_with_sizes(sizes, axis)

    filters = zip(parts, split(weights, 0), split(biases, 0), split(past, 1), strict=True)
    return [causal_conv1d(x, weight, bias, initial_state=state, **options)[0] for x, weight, bias, state in filters]


def _run(layer: Any, x: Projections, cache: Any, offsets: Tensor | None) -> Tensor:
    """Any number of tokens, with gradients."""
    entry = None if cache is None else cache.layers[layer.layer_idx]
    width, past, state = layer.conv_kernel_size, None, None
    if entry is not None and entry.has_previous_state[0]:
        # A cache that records its past holds any number of inputs. Padding also makes the copy that autograd needs.
        past, state = entry.conv_states[0][..., -width:], entry.recurrent_states[0]
        past = torch.nn.functional.pad(past, (width - past.shape[2], 0))
        state = state.clone() if torch.is_grad_enabled() else state
    *qkv, a, b = [y if offsets is None else y.flatten(0, 1)[None] for y in (*x.qkv, x.a, x.b)]
    q, k, v = _heads(layer, _convolve(layer, qkv, past, offsets))
    options, tokens = _rule_options(layer, x), x.a.shape[1]
    options.update(output_final_state=entry is not None, cu_seqlens=offsets)
    final: Tensor | list[Tensor | None] | None
    if entry is not None and entry.record_past and getattr(entry, "recurrent_states_to_keep", 0):
        o, final = _run_keeping_states((q, k, v, a, b), state, options, min(entry.recurrent_states_to_keep, tokens))
    else:
        o, final = chunk_gated_delta_rule(q, k, v, a, b, initial_state=state, **options)
    if entry is not None:
        kept = tokens if entry.record_past else min(tokens, width)
        last_inputs = _joined([y[:, tokens - kept :] for y in x.qkv]).mT
        cache.update_conv_state(last_inputs, layer.layer_idx, conv_kernel_size=width)
        _count(entry, tokens - kept)
        cache.update_recurrent_state(final, layer.layer_idx)
    return o


def _run_keeping_states(
    inputs: Sequence[Tensor], state: Tensor | None, options: dict[str, Any], steps: int
) -> tuple[Tensor, list[Tensor | None]]:
    """Take the last tokens singly, and list the state after each call, so that assisted decoding can roll back."""
    rest = inputs[0].shape[1] - steps
    outputs, states = [], []
    for q, k, v, a, b in zip(*(x.split([rest] * (rest > 0) + [1] * steps, 1) for x in inputs), strict=True):
        o, state = chunk_gated_delta_rule(q, k, v, a, b, initial_state=state, **options)
        outputs.append(o)
        states.append(state)
    return torch.cat(outputs, dim=1), states
