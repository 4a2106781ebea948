"""The arguments that the GPU kernels of the gated delta rule share."""

from typing import Any

from torch import Tensor

from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.launch import dense_and_aligned

VARYING = (
    *("g", "beta", "A_log", "dt_bias", "cu_seqlens"),
    *("g_batch", "g_token", "g_head", "beta_batch", "beta_token", "beta_head"),
    *("tokens", "heads", "group"),
)
"""Those of `gate_arguments` whose value or alignment must not be compiled in."""


def gate_arguments(problem: Problem) -> tuple[Any, ...]:
    """Every kernel's last arguments: the gates, the offsets, the sizes and the scale."""
    _, tokens, heads, _ = problem.v.shape
    return (
        *(problem.g, problem.beta, _dense(problem.A_log), _dense(problem.dt_bias), _dense(problem.cu_seqlens)),
        *problem.g.stride(),
        *problem.beta.stride(),
        *(tokens, heads, heads // problem.k.shape[2], problem.query_scale),
    )


def chunk_arguments(problem: Problem, o: Tensor, final_state: Tensor | None) -> tuple[Any, ...]:
    """What a chunked kernel takes after q, k and v."""
    return o, final_state, dense_and_aligned(problem.initial_state), *gate_arguments(problem)


def shared_constants(problem: Problem) -> tuple[int, ...]:
    keys, values = problem.k.shape[3], problem.v.shape[3]
    return keys, values, bool(problem.use_qk_l2norm_in_kernel), problem.beta_range, bool(problem.state_v_first)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
