"""The arguments that the GPU kernels of the gated delta rule share."""

from typing import Any

import torch
from torch import Tensor

from deltaflux.device.pools import stride_unit
from deltaflux.ops.delta_rule.problem import Problem, Scan
from deltaflux.runtime import guard
from deltaflux.runtime.launch import Launch, dense_and_aligned, with_aligned_rows
from deltaflux.runtime.pools import slot_arguments, stop_arguments

VARYING = (
    *("g", "beta", "A_log", "dt_bias", "cu_seqlens"),
    *("g_batch", "g_token", "g_head", "beta_batch", "beta_token", "beta_head"),
    *("tokens", "heads", "group"),
)
"""Those of `gate_arguments` whose value or alignment must not be compiled in."""
POOL_VARYING = ("state_stride", "checkpoint_stride", *guard.POOL_VARYING)
"""The same for `pool_arguments`."""
STRIDES = tuple(f"{name}_{axis}" for name in "qkv" for axis in ("batch", "token", "head"))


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


def pool_arguments(problem: Problem, scan: Scan) -> tuple[Any, ...]:
    """The states at both ends of a scan, in a pool or not, and its checkpoints. `device.pools` reads them.

    They are final_state, initial_state, state_stride, checkpoints, checkpoint_stride, and then `slot_arguments`
    and `stop_arguments`.
    """
    if not problem.in_place:
        states = (scan.final_state, dense_and_aligned(scan.initial_state))
        size = problem.k.shape[3] * problem.v.shape[3]
        return (
            *states,
            problem.v.shape[2] * size // stride_unit(size),
            None,
            0,
            *slot_arguments(None, 0),
            *stop_arguments(None),
        )
    pool, checkpoints = problem.pool, problem.checkpoints
    kept = (None, 0) if checkpoints is None else _slots_of("checkpoints.states", checkpoints.states)
    return (
        pool,
        *_slots_of("state", pool),
        *kept,
        *slot_arguments(problem.slots, len(pool)),
        *stop_arguments(checkpoints),
    )


def _slots_of(name: str, x: Tensor) -> tuple[Tensor, int]:
    """x, and its slots' stride as `device.pools.slot_pointers` takes it."""
    unit = stride_unit(x.shape[2] * x.shape[3])
    if not x[:1].is_contiguous() or x.data_ptr() % 16 or (len(x) > 1 and x.stride(0) % unit):
        raise ValueError(
            f"each slot of {name} must be contiguous and start on 16 bytes, got shape {list(x.shape)}, "
            f"strides {list(x.stride())} and storage offset {x.storage_offset()}"
        )
    return x, x.stride(0) // unit


def plan_guard(problem: Problem, o: Tensor, overlap: bool) -> list[Launch]:
    """What goes before a forward scan: it asserts, and zeroes the rows of padding and of no sequence."""
    if problem.state_indices is None and problem.checkpoint_tokens is None:
        return guard.plan(problem.cu_seqlens, o, overlap)
    indices = (*slot_arguments(problem.slots, len(problem.pool)), *stop_arguments(problem.checkpoints))
    return [guard.plan_pool(problem.cu_seqlens, o, indices, overlap)]


def shared_constants(problem: Problem) -> tuple[int, ...]:
    keys, values = problem.k.shape[3], problem.v.shape[3]
    return keys, values, bool(problem.use_qk_l2norm_in_kernel), problem.beta_range, bool(problem.state_v_first)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()
