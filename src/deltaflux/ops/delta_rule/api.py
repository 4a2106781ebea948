"""The public functions of the gated delta rule."""

from numbers import Integral

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import backends, registration
from deltaflux.ops.delta_rule.inputs import describe
from deltaflux.runtime.dispatch import check_backend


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
        backend: "hopper", "triton" or "torch" to use that one or raise with its reason. None picks the
            fastest that accepts the call.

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
    check_backend(backend)
    problem = describe(
        *(q, k, v, g, beta),
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
    )
    # The dispatcher costs more than a short kernel, so only tracers go through the registered operator.
    tracing = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
    if tracing or type(q) is not Tensor or q.is_meta:
        return registration.chunk_forward(problem, backend)
    return backends.chunk_forward(problem, backend)
