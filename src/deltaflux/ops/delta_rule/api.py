"""The public functions of the gated delta rule."""

from numbers import Integral

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from deltaflux.ops.delta_rule import registration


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
    o, final_state = registration.run(tensors, (scale, output_final_state, *flags, backend, "chunk"))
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
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The function of `chunk_gated_delta_rule`, with its arguments and results, computed token by token.

    The kernel works in float32 throughout, so it is the more accurate form for 16-bit inputs, and the slower one
    for long sequences. Its back ends are "triton", "cpu" and "torch"; the last uses the chunked form.
    """
    tensors = (q, k, v, g, beta, A_log, dt_bias, initial_state, cu_seqlens, None, None)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first)
    o, final_state = registration.run(tensors, (scale, output_final_state, *flags, backend, "recurrent"))
    return o, final_state


def decode_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    state_indices: Tensor | None = None,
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
    backend: str | None = None,
) -> Tensor:
    """Advance each sequence by one token, updating its state in place. There are no gradients.

    The arguments that are not listed here are those of `chunk_gated_delta_rule`, with T = 1.

    Args:
        state: [N, HV, K, V], or a pool [slots, HV, K, V] with `state_indices`. It may have any strides and is
            never copied. Keep it in float32: a 16-bit state rounds slow decay away.
        state_indices: [N] int32 or int64. Sequence n uses slot `state_indices[n]`, and no two may use the same one.
            A negative index is padding, which touches no slot and gives zeros.
        out: where to write the output, shaped and typed like v.
        cu_seqlens: offsets of sequences packed into B = 1, each with one token or none.
        backend: "triton", "cpu", "torch" or None.

    Returns:
        The output, which is `out` if that was given.
    """
    tensors = (q, k, v, g, beta, A_log, dt_bias, state, cu_seqlens, state_indices, out)
    flags = (use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first)
    o = registration.decode(tensors, (scale, False, *flags, backend, "decode"))
    if not torch.compiler.is_compiling():
        increment_version((state, o))  # Autograd cannot see a kernel's writes, and must not use what it saved before.
    return o
