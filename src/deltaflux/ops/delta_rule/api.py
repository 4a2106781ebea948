"""The public functions of the gated delta rule."""

from numbers import Integral
from typing import Any

from torch import Tensor

from deltaflux.ops.delta_rule import backends, registration, speculation
from deltaflux.ops.delta_rule.cache import DecodeCache
from deltaflux.ops.drafts.problem import Drafts
from deltaflux.runtime.pools import (
    Checkpoints,
    Slots,
    as_slots,
    check_stop_tensors,
    checkpoint_fields,
    resolve_checkpoints,
)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule over whole sequences, computed a chunk of tokens at a time.

    For each value head, with a state S of shape [K, V], each token does

        S <- exp(g) S;   S <- S + k (beta (v - S^T k))^T;   o = scale S^T q

    Args:
        q, k: [B, T, H, K].
        v: [B, T, HV, V], of the same dtype. Value head j reads key head j // (HV // H).
        g: [B, T, HV], the natural logarithm of the decay.
        beta: [B, T, HV], the strength of each write.
        scale: K^-0.5 by default.
        initial_state: [N, HV, K, V] for N sequences, or None for zeros. It is not modified.
        output_final_state: also return the state after each sequence's last token.
        use_qk_l2norm_in_kernel: replace q and k by x / sqrt(sum(x^2) + 1e-6).
        use_gate_in_kernel: g is raw, and the gate is -exp(A_log) softplus(g + dt_bias).
        A_log, dt_bias: [HV], for `use_gate_in_kernel`. `dt_bias` is optional.
        use_beta_sigmoid_in_kernel: beta is raw, and the strength is sigmoid(beta).
        allow_neg_eigval: double that sigmoid.
        state_v_first: both states are [N, HV, V, K].
        cu_seqlens: [N + 1] int32 or int64 offsets of sequences packed into B = 1. Tokens outside every
            sequence give zeros.
        chunk_size: any positive integer. It cannot change the function, and each back end uses its own.
        batch_invariant: make a sequence's bits independent of its neighbours and its place in the batch, and the
            same if it is continued from its final state after a multiple of 64 tokens. It can be slower.
        backend: "hopper", "triton", "cpu" or "torch" to use that one or raise with its reason. None picks
            the fastest that accepts the call.

    Returns:
        The output, shaped and typed like v, and the final state or None. The state is float32, or float64
        for float64 inputs.

    Raises:
        TypeError, ValueError: for a wrong type, dtype, shape, device or option, before any kernel runs.
    """
    if isinstance(chunk_size, bool) or not isinstance(chunk_size, (int, Integral)):
        raise TypeError(f"chunk_size must be a positive integer, got {type(chunk_size).__name__}")
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be a positive integer, got {chunk_size}")
    tensors = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, None, None)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first)
    o, final_state = registration.run(tensors, (scale, output_final_state, *flags, backend, "chunk", batch_invariant))
    return o, final_state


def recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The function of `chunk_gated_delta_rule`, with its arguments and results, computed token by token.

    The kernel works in float32 throughout, so it is the more accurate form for 16-bit inputs, and the slower one
    for long sequences. Its back ends are "triton", "cpu" and "torch"; the last uses the chunked form.
    """
    tensors = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, None, None)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first)
    options = (scale, output_final_state, *flags, backend, "recurrent", batch_invariant)
    o, final_state = registration.run(tensors, options)
    return o, final_state


def _open_cache(
    cache: DecodeCache, slots: Tensor | Slots | None, kept: tuple[Any, ...], v_first: bool, backend: str | None
) -> tuple[Tensor, tuple[Any, ...]]:
    """Its pool, with no update pending in a slot that a prefill reads or writes, and `checkpoint_fields` for that."""
    if cache.state_v_first != v_first:
        raise ValueError(f"the cache was made with state_v_first={cache.state_v_first}, got {v_first}")
    pool, (states, tokens, rows) = cache.flush(slots, backend=backend), kept
    if tokens is None or not (states is None or states is pool):
        return pool, kept
    check_stop_tensors(tokens, rows, pool.device)
    cache.flush(resolve_checkpoints(Checkpoints(pool, tokens, rows), None)[1].flatten(), backend=backend)
    return pool, (None, tokens, rows)


def prefill_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | DecodeCache,
    *,
    state_indices: Tensor | Slots | None = None,
    checkpoints: Checkpoints | None = None,
    out: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Advance each sequence by any number of tokens, updating its state in place. There are no gradients.

    It is `chunk_gated_delta_rule` with the arguments and result of `decode_gated_delta_rule`.

    Args:
        state: [N, HV, K, V], or a pool [slots, HV, K, V] with `state_indices`. It is never copied. Slots may lie any
            distance apart, but on a GPU each must be contiguous and start on 16 bytes. Of a `DecodeCache`, the slots
            in use are flushed first.
        checkpoints: states to keep from within the sequences, for a prefix cache.
    """
    read, write, fresh, padding = as_slots(state_indices)
    kept = checkpoint_fields(checkpoints, state)
    if isinstance(state, DecodeCache):
        state, kept = _open_cache(state, state_indices, kept, state_v_first, None if backend == "hopper" else backend)
    tensors = (q, k, v, g, beta, A_log, dt_bias, state, cu_seqlens, read, out, write, fresh, *kept)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first)
    options = (scale, False, *flags, backend, "prefill", batch_invariant, padding)
    return registration.in_place(backends.prefill, tensors, options)


def decode_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | DecodeCache,
    *,
    state_indices: Tensor | Slots | None = None,
    drafts: Drafts | None = None,
    out: Tensor | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
) -> Tensor:
    """Advance each sequence by one token, updating its state in place. There are no gradients.

    The arguments that are not listed here are those of `chunk_gated_delta_rule`, with T = 1.

    Args:
        state: [N, HV, K, V], or a pool [slots, HV, K, V] with `state_indices`. It may have any strides and is
            never copied. Keep it in float32: a 16-bit state rounds slow decay away. A `DecodeCache` of it
            defers the writes.
        state_indices: [N] int32 or int64. Sequence n uses slot `state_indices[n]`, and no two may use the same one.
            A negative index is padding, which touches no slot and gives zeros. `Slots` can say more.
        drafts: the tokens are drafts. A sequence may then have several, and they leave its state alone until they
            are committed.
        out: where to write the output, shaped and typed like v.
        cu_seqlens: offsets of sequences packed into B = 1, each with one token or none.
        backend: "triton", "cpu", "torch" or None.

    Returns:
        The output, which is `out` if that was given.
    """
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first)
    if drafts is not None or isinstance(state, DecodeCache):
        given = (q, k, v, g, beta, A_log, dt_bias, cu_seqlens)
        return speculation.decode(given, state, state_indices, out, drafts, (scale, *flags, batch_invariant, backend))
    options = (scale, False, *flags, backend, "decode", batch_invariant)
    if isinstance(state_indices, Slots):
        read, write, fresh, padding = as_slots(state_indices)
        routed = (q, k, v, g, beta, A_log, dt_bias, state, cu_seqlens, read, out, write, fresh, None, None, None)
        return registration.in_place(backends.run, routed, (*options, padding))
    tensors = (q, k, v, g, beta, A_log, dt_bias, state, cu_seqlens, state_indices, out)
    return registration.in_place(backends.run, tensors, options)
