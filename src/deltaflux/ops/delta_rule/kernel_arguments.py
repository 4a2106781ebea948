"""The arguments that the GPU kernels of the gated delta rule share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.launch import with_aligned_rows

VARYING = (
    *("g", "beta", "A_log", "dt_bias", "cu_seqlens"),
    *("g_batch", "g_token", "g_head", "beta_batch", "beta_token", "beta_head"),
    *("tokens", "heads", "group"),
)
"""Those of `gate_arguments` whose value or alignment must not be compiled in."""
STRIDES = tuple(f"{name}_{axis}" for name in "qkv" for axis in ("batch", "token", "head"))


class GateParts(NamedTuple):
    """Terms of dg and dbeta in float32, each [blocks, HV, terms, tokens of a block]."""

    g: Tensor
    beta: Tensor
    # With this, dg_t sums `g` from t on and `leaving` before t. And `beta` comes from dV in place of Z, except in the
    # rows of a tiny beta, where dV still holds Z.
    leaving: Tensor | None = None


def new_states(problem: Problem, initial_state: Tensor | None, block: int, dtype: torch.dtype) -> Tensor:
    """Room for the states that a scan from `initial_state` saves. A traced size of 1 would be compiled in."""
    batch, tokens, heads, values = problem.v.shape
    slots = (0 if initial_state is None else problem.sequences) + torch.sym_max(
        (batch * tokens + block - 1) // block, 2
    )
    return problem.v.new_empty(slots, values, heads, problem.k.shape[3], dtype=dtype)


def unit_of(x: Tensor) -> int:
    """The alignment of dense rows, in elements, up to 16 bytes."""
    return min(x.shape[3] & -x.shape[3], 16 // x.element_size())


def strided_rows(x: Tensor) -> tuple[Tensor, int, int, int]:
    """x and its outer strides, as `device.rows.strided_head` takes them."""
    unit = unit_of(x)
    x, batch, token, head = with_aligned_rows(x, unit)
    return x, batch // unit, token // unit, head // unit


def gate_arguments(problem: Problem) -> tuple[Any, ...]:
    """Every kernel's last arguments: the gates, the offsets, the sizes and the scale."""
    _, tokens, heads, _ = problem.v.shape
    return (
        *(problem.g, problem.beta, _dense(problem.A_log), _dense(problem.dt_bias), _dense(problem.cu_seqlens)),
        *problem.g.stride(),
        *problem.beta.stride(),
        *(tokens, heads, heads // problem.k.shape[2], problem.query_scale),
    )


def shared_constants(problem: Problem) -> tuple[int, ...]:
    keys, values = problem.k.shape[3], problem.v.shape[3]
    return keys, values, bool(problem.use_qk_l2norm_in_kernel), problem.beta_range, bool(problem.state_v_first)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
