"""The public functions on sharded sequences."""

from typing import Any

from torch import Tensor

from deltaflux.distributed import causal_conv, delta_rule
from deltaflux.distributed.agreement import Group, agree, describe, offsets_like, shared_errors, uncompiled
from deltaflux.distributed.pieces import SHARDED
from deltaflux.distributed.shard import Shard
from deltaflux.ops.causal_conv.backends import OPERATION as CONVOLUTION
from deltaflux.ops.causal_conv.problem import Problem as Convolution
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.ops.delta_rule.registration import OPERATION as RULE
from deltaflux.runtime.operation import Operation


def checked(operation: Operation, problem: Any) -> Any:
    """All that a rank can check alone, its back end included."""
    for name, x in zip(problem._fields, problem[: operation.tensors], strict=False):
        if hasattr(x, "device_mesh"):
            raise TypeError(f"{name} must be this rank's own tensor, as to_local() gives it, got a DTensor")
    problem = operation.check(problem._replace(cu_seqlens=offsets_like(problem.cu_seqlens, problem[0])))
    operation.uses_kernel(problem)
    return problem


def _agreed(operation: Operation, problem: Any, sharded: tuple[str, ...], group: Group) -> tuple[Shard, Any]:
    if isinstance(group, Shard):  # A layer agrees once for all its operations.
        return group, checked(operation, problem)
    with shared_errors(group):
        cu_seqlens, problem = problem.cu_seqlens, checked(operation, problem)
        report = describe(operation.name, problem._asdict(), sharded, cu_seqlens)
    return agree(group, report, problem[0].device), problem


@uncompiled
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
    backend: str | None = None,
    group: Group = None,
) -> tuple[Tensor, Tensor | None]:
    """`deltaflux.chunk_gated_delta_rule` on the tokens of all ranks, joined in the order of the ranks.

    Every rank of the group must make the call, and run its backward pass if it has gradients. Those are of the sum of
    the ranks' losses; for an argument that is the same on every rank, each gets a term, and the terms add up to it.

    Args:
        q, k, v, g, beta: this rank's tokens. T may differ between ranks, and may be 0.
        initial_state: of all sequences, and the same on every rank.
        cu_seqlens: offsets among the tokens of all ranks, and the same on every rank. They are read on the host, so
            they are best kept there.
        group: a process group, a one-dimensional `DeviceMesh`, or None for the default group.

    Returns:
        The output for this rank's tokens, and the final states of all sequences or None.

    Raises:
        TypeError, ValueError: on every rank, if one rank's arguments are wrong or the ranks' do not agree.
    """
    problem = Problem(
        *(q, k, v, g, beta),
        A_log=A_log,
        dt_bias=dt_bias,
        initial_state=initial_state,
        cu_seqlens=cu_seqlens,
        scale=scale,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        backend=backend,
    )
    return delta_rule.run(*_agreed(RULE, problem, SHARDED, group))


@uncompiled
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str | None = None,
    group: Group = None,
) -> tuple[Tensor, Tensor | None]:
    """`deltaflux.causal_conv1d` on the tokens of all ranks, of which x has this rank's.

    The states, the offsets, the group, the gradients and the errors are as in `chunk_gated_delta_rule`.
    """
    problem = Convolution(x, weight, bias, initial_state, cu_seqlens, activation, output_final_state, backend)
    return causal_conv.run(*_agreed(CONVOLUTION, problem, ("x",), group))  # type: ignore[no-any-return]
