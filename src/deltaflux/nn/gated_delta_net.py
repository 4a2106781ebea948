"""The Gated DeltaNet layer.

The names and shapes in its `state_dict` are a stored format, and are those of flash-linear-attention's layer.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deltaflux import distributed
from deltaflux.distributed.agreement import Group, agree, describe, offsets_like, shared_errors, uncompiled
from deltaflux.distributed.shard import Shard
from deltaflux.nn.cache import GatedDeltaNetCache
from deltaflux.ops.causal_conv.api import causal_conv1d, causal_conv1d_update
from deltaflux.ops.delta_rule.api import chunk_gated_delta_rule, decode_gated_delta_rule
from deltaflux.ops.gated_rms_norm.api import gated_rms_norm
from deltaflux.runtime.checks import FLOATS, check_packing, check_rank, check_shape, check_tensor
from deltaflux.runtime.dispatch import check_backend


class GatedDeltaNet(nn.Module):
    """Gated DeltaNet's token mixer: projections, short convolutions, the gated delta rule and a gated norm.

    Args:
        hidden_size: the width of the input and the output.
        expand_v: the size V of a value head is `head_dim * expand_v`.
        head_dim, num_heads: the size K and the number H of query and key heads.
        num_v_heads: HV, a multiple of H. By default, H.
        use_gate: gate the normalised output, with `output_gate_activation`: "swish", "silu" or "sigmoid".
        use_short_conv: pass q, k and v through convolutions of width `conv_size`, with a bias if `conv_bias`.
        allow_neg_eigval: let beta range to 2 instead of 1.
        norm_eps: the epsilon of the output's norm.
        backend: "triton", "cpu" or "torch" for every operation. None picks the fastest for each.
    """

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        *,
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        heads, values = num_heads if num_v_heads is None else num_v_heads, round(head_dim * expand_v)
        _check_sizes(hidden_size=hidden_size, head_dim=head_dim, num_heads=num_heads, num_v_heads=heads)
        _check_sizes(conv_size=conv_size)
        if values < 1 or not math.isclose(values, head_dim * expand_v, rel_tol=1e-5):
            raise ValueError(f"head_dim * expand_v must be a positive integer, got {head_dim} * {expand_v}")
        if heads % num_heads:
            raise ValueError(f"num_v_heads must be a multiple of num_heads = {num_heads}, got {heads}")
        if output_gate_activation not in ("swish", "silu", "sigmoid"):
            raise ValueError(f"output_gate_activation must be swish, silu or sigmoid, got {output_gate_activation!r}")
        check_backend(backend)
        self.hidden_size, self.num_heads, self.num_v_heads = hidden_size, num_heads, heads
        self.head_k_dim, self.head_v_dim = head_dim, values
        self.use_gate, self.use_short_conv, self.allow_neg_eigval = use_gate, use_short_conv, allow_neg_eigval
        self.output_gate_activation, self.norm_eps, self.backend = output_gate_activation, norm_eps, backend

        linear = partial(nn.Linear, bias=False, device=device, dtype=dtype)
        widths = (num_heads * head_dim, num_heads * head_dim, heads * values)
        self.A_log, self.dt_bias = (nn.Parameter(torch.empty(heads, device=device, dtype=dtype)) for _ in range(2))
        self.q_proj, self.k_proj, self.v_proj = (linear(hidden_size, width) for width in widths)
        self.a_proj, self.b_proj = linear(hidden_size, heads), linear(hidden_size, heads)
        if use_short_conv:  # These and the norm hold weights for the kernels.
            conv = partial(nn.Conv1d, kernel_size=conv_size, bias=conv_bias, device=device, dtype=dtype)
            self.q_conv1d, self.k_conv1d, self.v_conv1d = (conv(width, width, groups=width) for width in widths)
        if use_gate:
            self.g_proj = linear(hidden_size, heads * values)
        self.o_norm = nn.RMSNorm(values, eps=norm_eps, device=device, dtype=dtype)
        self.o_proj = linear(heads * values, hidden_size)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the decay's parameters as Mamba-2 does: a rate up to 16, and a step from 0.001 to 0.1."""
        uniform = partial(torch.rand_like, self.A_log, dtype=torch.float32)  # Under FSDP2, a DTensor.
        step = 0.001 * 100 ** uniform()
        self.A_log.copy_((16 * (1 - uniform())).log())
        self.dt_bias.copy_(step.expm1().log())  # softplus(dt_bias) is the step.
        for parameter in (self.A_log, self.dt_bias):
            parameter._no_weight_decay = True  # type: ignore[attr-defined]

    def extra_repr(self) -> str:
        return f"H={self.num_heads}, HV={self.num_v_heads}, K={self.head_k_dim}, V={self.head_v_dim}"

    def new_cache(self, sequences: int) -> GatedDeltaNetCache:
        """A cache of sequences that have not begun, on the layer's device."""
        weight = self.o_norm.weight
        dtype = torch.promote_types(weight.dtype, torch.float32)
        zeros = partial(torch.zeros, dtype=weight.dtype, device=weight.device)
        return GatedDeltaNetCache(
            zeros(sequences, self.num_v_heads, self.head_v_dim, self.head_k_dim, dtype=dtype),
            tuple(zeros(sequences, conv.in_channels, conv.kernel_size[0] - 1) for conv in self._convolutions()),
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        cache: GatedDeltaNetCache | None = None,
        *,
        cu_seqlens: Tensor | None = None,
        group: Group = None,
    ) -> Tensor:
        """Map [B, T, hidden_size] to the same shape. Without a group, the host never waits for the GPU.

        Args:
            attention_mask: [B, T], or longer with these tokens last. A token marked 0, wherever it stands, is skipped
                as if it were not there, and gives zeros.
            cache: continue its sequences, and update it.
            cu_seqlens: [N + 1] offsets of sequences packed into B = 1, instead of a mask.
            group: a process group or one-dimensional `DeviceMesh` whose ranks hold the tokens in order, as in
                `deltaflux.distributed`. The cache and the offsets are then those of the whole sequences.
        """
        shard = None if group is None else self._agree(hidden_states, attention_mask, cache, cu_seqlens, group)
        if shard is None:
            self._check(hidden_states, attention_mask, cache, cu_seqlens)
        batch, tokens, _ = hidden_states.shape
        if cache is not None and cache.state.requires_grad and not torch.is_grad_enabled():
            cache.detach()  # Or later gradients would skip this call on their way to earlier ones.
        if shard is not None:
            return self._output(self._run(hidden_states, cache, cu_seqlens, shard), hidden_states)
        keep = None if attention_mask is None else attention_mask[:, attention_mask.shape[1] - tokens :] != 0
        x = hidden_states if keep is None else torch.where(keep[..., None], hidden_states, 0)
        if cache is not None and tokens == 1 and cu_seqlens is None and not torch.is_grad_enabled():
            slots = None if keep is None else torch.where(keep[:, 0], torch.arange(batch, device=x.device), -1)
            return self._output(self._step(x, cache, slots), x)
        if keep is None:
            return self._output(self._run(x, cache, cu_seqlens), x)
        # The kept tokens move to the front as packed sequences. The others then belong to none, and give zeros.
        order = (~keep).flatten().byte().argsort(stable=True)
        x = x.flatten(0, 1).index_select(0, order)[None]
        y = self._output(self._run(x, cache, nn.functional.pad(keep.sum(1).cumsum(0), (1, 0))), x)[0]
        return torch.empty_like(y).index_copy_(0, order, y).view(batch, tokens, self.hidden_size)

    def _check(self, x: Tensor, mask: Tensor | None, cache: GatedDeltaNetCache | None, offsets: Tensor | None) -> None:
        check_rank("hidden_states", check_tensor("hidden_states", x, FLOATS), "[B, T, hidden_size]", 3)
        batch, tokens, _ = x.shape
        check_shape("hidden_states", x, "[B, T, hidden_size]", (batch, tokens, self.hidden_size))
        if mask is not None:
            if offsets is not None:
                raise ValueError("attention_mask and cu_seqlens both say where sequences are, so pass only one")
            if mask.dim() != 2 or mask.shape[0] != batch or mask.shape[1] < tokens:
                raise ValueError(f"attention_mask must have shape [B, T] = {[batch, tokens]}, got {list(mask.shape)}")
        if cache is not None:
            if not isinstance(cache, GatedDeltaNetCache):
                raise TypeError(f"cache must come from the layer's new_cache, got {type(cache).__name__}")
            sequences = batch if offsets is None else offsets.shape[0] - 1
            shape = (sequences, self.num_v_heads, self.head_v_dim, self.head_k_dim)
            check_shape("cache.state", cache.state, "[N, HV, V, K]", shape)

    @uncompiled
    def _agree(
        self, x: Tensor, mask: Tensor | None, cache: GatedDeltaNetCache | None, offsets: Tensor | None, group: Group
    ) -> Shard:
        with shared_errors(group):
            if mask is not None:
                raise ValueError("attention_mask must be None with a group: pack the sequences, and pass cu_seqlens")
            if offsets is not None:
                check_packing(offsets_like(offsets, x), check_tensor("hidden_states", x, FLOATS))
            self._check(x, None, cache, offsets)
            states = () if cache is None else (cache.state, *cache.conv_states)
            arguments = {
                "hidden_states": x,
                "the layer": (self.extra_repr(), self.allow_neg_eigval, self.backend),
                "autocast": torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type),
                **{f"tensor {n} of the cache": state for n, state in enumerate(states)},
                **dict(self.named_parameters()),
            }
            report = describe("GatedDeltaNet", arguments, ["hidden_states"], offsets)
        return agree(group, report, x.device)

    def _convolutions(self) -> tuple[nn.Conv1d, ...]:
        return (self.q_conv1d, self.k_conv1d, self.v_conv1d) if self.use_short_conv else ()

    def _rule_arguments(self, x: Tensor, qkv: Sequence[Tensor]) -> dict[str, Any]:
        q, k, v = qkv if self.use_short_conv else map(nn.functional.silu, qkv)
        return {
            "q": q.unflatten(2, (self.num_heads, self.head_k_dim)),
            "k": k.unflatten(2, (self.num_heads, self.head_k_dim)),
            "v": v.unflatten(2, (self.num_v_heads, self.head_v_dim)),
            "g": self.a_proj(x),
            "beta": self.b_proj(x),
            "use_qk_l2norm_in_kernel": True,
            "use_gate_in_kernel": True,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "use_beta_sigmoid_in_kernel": True,
            "allow_neg_eigval": self.allow_neg_eigval,
            "state_v_first": True,
            "backend": self.backend,
        }

    def _step(self, x: Tensor, cache: GatedDeltaNetCache, slots: Tensor | None) -> Tensor:
        """One token, in place. A sequence whose slot is negative stays as it is."""
        qkv = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        update = partial(causal_conv1d_update, activation="silu", state_indices=slots, backend=self.backend)
        for n, (conv, past) in enumerate(zip(self._convolutions(), cache.conv_states, strict=True)):
            qkv[n] = update(qkv[n], past, conv.weight.squeeze(1), conv.bias)
        return decode_gated_delta_rule(**self._rule_arguments(x, qkv), state=cache.state, state_indices=slots)

    def _run(
        self, x: Tensor, cache: GatedDeltaNetCache | None, cu_seqlens: Tensor | None, shard: Shard | None = None
    ) -> Tensor:
        qkv = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        options: dict[str, Any] = {"output_final_state": cache is not None, "cu_seqlens": cu_seqlens}
        convolve: Any = causal_conv1d if shard is None else partial(distributed.causal_conv1d, group=shard)
        rule: Any = (
            chunk_gated_delta_rule if shard is None else partial(distributed.chunk_gated_delta_rule, group=shard)
        )
        convolve = partial(convolve, activation="silu", backend=self.backend)
        conv_states: list[Any] = []
        for n, conv in enumerate(self._convolutions()):
            past = None if cache is None else cache.conv_states[n]
            qkv[n], past = convolve(qkv[n], conv.weight.squeeze(1), conv.bias, initial_state=past, **options)
            conv_states.append(past)
        initial = None if cache is None else cache.state
        o, state = rule(**self._rule_arguments(x, qkv), initial_state=initial, **options)
        if cache is not None and state is not None:
            if torch.is_grad_enabled():
                cache.state, cache.conv_states = state, tuple(conv_states)
            else:
                for old, new in zip((cache.state, *cache.conv_states), (state, *conv_states), strict=True):
                    old.copy_(new)
        return o  # type: ignore[no-any-return]

    def _output(self, o: Tensor, x: Tensor) -> Tensor:
        if self.use_gate:
            gate, activation = self.g_proj(x).view(o.shape), self.output_gate_activation
            o = gated_rms_norm(
                o, gate, self.o_norm.weight, eps=self.norm_eps, activation=activation, backend=self.backend
            )
        else:
            o = self.o_norm(o.to(self.o_norm.weight.dtype))
        return self.o_proj(o.flatten(2))  # type: ignore[no-any-return]


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
