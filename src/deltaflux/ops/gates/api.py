"""The public function of the gates."""

import torch
from torch import Tensor

from deltaflux.ops.gates.backends import OPERATION
from deltaflux.runtime.operation import register

_call = register(OPERATION)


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
    return _call((a, b, A_log, dt_bias), (g_dtype, backend))  # type: ignore[no-any-return]
