"""The public function of the gates."""

import torch
from torch import Tensor

from deltaflux.ops.gates import backends, registration
from deltaflux.runtime.dispatch import is_traced, needs_gradients


def gated_delta_gates(
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None,
    *,
    g_dtype: torch.dtype | None = torch.float32,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """g = -exp(A_log) softplus(a + dt_bias) and beta = sigmoid(b), from one kernel and with gradients.

    Args:
        a, b: [..., HV], with any strides.
        A_log, dt_bias: [HV]. `dt_bias` may be None.
        g_dtype: the dtype of g, or None for that of a. beta has the dtype of b.
        backend: "triton" or "torch" to use that one or raise with its reason. None picks the fastest.
    """
    problem = backends.Problem(a, b, A_log, dt_bias, g_dtype, backend)
    traced = is_traced(a)
    if not traced and not needs_gradients((a, b, A_log, dt_bias)):
        return backends.run(problem)
    backends.check(problem)
    if traced or backends.uses_kernel(problem):
        return registration.forward(*problem)  # type: ignore[no-any-return]
    return backends.run_torch(problem)
