"""The arguments that every GPU kernel of the gated delta rule takes after q, k and v."""

from typing import Any

from torch import Tensor

from deltaflux.ops.delta_rule.problem import Problem

VARYING = (
    *("g", "beta", "A_log", "dt_bias", "cu_seqlens"),
    *("g_batch", "g_token", "g_head", "beta_batch", "beta_token", "beta_head"),
    *("tokens", "heads", "group"),
)
"""The arguments whose value or alignment must not be compiled in."""


def shared_arguments(problem: Problem, o: Tensor, final_state: Tensor | None) -> tuple[Any, ...]:
    _, tokens, heads, _ = problem.v.shape
    initial_state = _dense(problem.initial_state)
    if initial_state is not None and initial_state.data_ptr() % 16:
        initial_state = initial_state.clone()
    return (
        *(o, final_state, initial_state, problem.g, problem.beta),
        *(_dense(problem.A_log), _dense(problem.dt_bias), _dense(problem.cu_seqlens)),
        *problem.g.stride(),
        *problem.beta.stride(),
        *(tokens, heads, heads // problem.k.shape[2], problem.scale),
    )


def shared_constants(problem: Problem) -> tuple[int, ...]:
    return problem.k.shape[3], problem.v.shape[3], problem.l2norm, problem.beta_range, problem.state_v_first


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
