"""Validate a call of the gated delta rule."""

from numbers import Real

import torch
from torch import Tensor

from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.checks import (
    FLOATS,
    check_packing,
    check_rank,
    check_shape,
    check_tensor,
    check_writable,
)
from deltaflux.runtime.dispatch import check_backend, needs_gradients
from deltaflux.runtime.pools import check_slot_tensors, check_stop_tensors
from deltaflux.runtime.sequences import check_checkpoints, check_offsets, check_slots

_FLAGS = tuple(name for name, default in Problem._field_defaults.items() if default is False)


def check(problem: Problem) -> Problem:
    """Raise TypeError or ValueError for anything wrong that shows without reading a tensor's values.

    Returns the problem with autocast applied.
    """
    _check_options(problem)
    device = check_tensor("q", problem.q, FLOATS).device
    for name in ("k", "v", "g", "beta"):
        check_tensor(name, getattr(problem, name), FLOATS, device)
    _check_shapes(problem)
    if not problem.q.dtype == problem.k.dtype == problem.v.dtype:
        problem = _autocast(problem)
    _check_gate_parameters(problem)
    if problem.cu_seqlens is not None:
        check_packing(problem.cu_seqlens, problem.q)
    if problem.in_place:
        _check_in_place(problem)
    elif problem.initial_state is not None:
        _check_state("initial_state", problem.initial_state, problem, "N", problem.sequences)
    return problem


def check_index_values(problem: Problem) -> None:
    """Raise ValueError on the CPU; elsewhere, fail a device assertion."""
    offsets, tokens = problem.cu_seqlens, problem.v.shape[1]
    if offsets is not None:
        check_offsets(offsets, tokens, single=problem.form == "decode")
    if problem.slots is not None:
        check_slots(problem.slots, len(problem.pool))
    if problem.checkpoints is not None:
        check_checkpoints(problem.checkpoints, offsets, tokens, problem.routes(), problem.pool)


def _check_options(problem: Problem) -> None:
    check_backend(problem.backend)
    for name in _FLAGS:
        if not isinstance(getattr(problem, name), int):
            raise TypeError(f"{name} must be True or False, got {type(getattr(problem, name)).__name__}")
    if problem.allow_neg_eigval and not problem.use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval=True doubles sigmoid(beta), so it needs use_beta_sigmoid_in_kernel=True")
    if problem.scale is not None and not isinstance(problem.scale, (float, torch.SymFloat, Real)):
        raise TypeError(f"scale must be a number or None, got {type(problem.scale).__name__}")


def _check_shapes(problem: Problem) -> None:
    q, v = problem.q, problem.v
    check_rank("q", q, "[B, T, H, K]", 4)
    check_rank("v", v, "[B, T, HV, V]", 4)
    batch, tokens, key_heads, keys = q.shape
    _, _, heads, values = v.shape
    check_shape("k", problem.k, "[B, T, H, K]", (batch, tokens, key_heads, keys))
    check_shape("v", v, "[B, T, HV, V]", (batch, tokens, heads, values))
    if key_heads == 0 or keys == 0 or heads == 0 or values == 0:
        raise ValueError(f"H, K, HV and V must be positive, got q of shape {list(q.shape)} and v of {list(v.shape)}")
    if heads % key_heads:
        raise ValueError(f"v must have a multiple of the {key_heads} heads of q and k, got {heads} heads")
    check_shape("g", problem.g, "[B, T, HV]", (batch, tokens, heads))
    check_shape("beta", problem.beta, "[B, T, HV]", (batch, tokens, heads))


def _check_gate_parameters(problem: Problem) -> None:
    if problem.use_gate_in_kernel and problem.A_log is None:
        raise ValueError("use_gate_in_kernel=True needs A_log of shape [HV], got None")
    for name, x in (("A_log", problem.A_log), ("dt_bias", problem.dt_bias)):
        if x is not None:
            if not problem.use_gate_in_kernel:
                raise ValueError(f"{name} is used only with use_gate_in_kernel=True, got use_gate_in_kernel=False")
            check_shape(name, check_tensor(name, x, FLOATS, problem.q.device), "[HV]", (problem.v.shape[2],))


def _check_state(name: str, state: object, problem: Problem, first_axis: str, count: int | None) -> Tensor:
    """A state for each of `count` sequences, or a pool of any size with None."""
    state = check_tensor(name, state, FLOATS, problem.q.device)
    axes = f"[{first_axis}, HV, V, K]" if problem.state_v_first else f"[{first_axis}, HV, K, V]"
    check_rank(name, state, axes, 4)
    check_shape(name, state, axes, (state.shape[0] if count is None else count, *problem.state_shape[1:]))
    return state


def _check_in_place(problem: Problem) -> None:
    v, slots = problem.v, problem.slots
    if problem.form == "decode" and problem.cu_seqlens is None and v.shape[1] > 1:
        raise ValueError(f"decode takes one token for each sequence, got T = {v.shape[1]}")
    first_axis = ("N", problem.sequences) if slots is None else ("slots", None)
    check_writable("state", _check_state("state", problem.initial_state, problem, *first_axis))
    if slots is not None:
        check_slot_tensors(slots, problem.sequences, v.device)
    if problem.checkpoint_states is not None or problem.checkpoint_tokens is not None:
        _check_checkpoints(problem)
    if problem.out is not None:
        check_shape("out", check_tensor("out", problem.out, (v.dtype,), v.device), "[B, T, HV, V]", tuple(v.shape))
        check_writable("out", problem.out)
    if needs_gradients((*problem.differentiable, problem.out, problem.checkpoint_states)):
        other = "recurrent" if problem.form == "decode" else "chunk"
        raise ValueError(
            f"{problem.form} has no gradients, but an input requires them: call it under torch.no_grad(), "
            f"or use {other}_gated_delta_rule"
        )


def _check_checkpoints(problem: Problem) -> None:
    device, sequences = problem.v.device, problem.sequences
    tokens = check_stop_tensors(problem.checkpoint_tokens, problem.checkpoint_slots, device)
    check_shape("checkpoints.tokens", tokens, "[N] or [N, M]", (sequences, *tokens.shape[1:2]))
    states = problem.pool if problem.checkpoint_states is None else problem.checkpoint_states
    check_tensor("checkpoints.states", states, (problem.state_dtype,), device)
    check_writable("checkpoints.states", _check_state("checkpoints.states", states, problem, "rows", None))
    if problem.checkpoint_slots is None and states.shape[0] < tokens.numel():
        raise ValueError(
            f"without slots, checkpoints.states needs a row for each of {tokens.numel()} tokens, got {states.shape[0]}"
        )


def _autocast(problem: Problem) -> Problem:
    """Autocast leaves normalised q and k in float32 beside a 16-bit v. Anywhere else a mixture is a mistake."""
    q, k, v = problem.q, problem.k, problem.v
    if not torch.is_autocast_enabled(q.device.type) or torch.float64 in (q.dtype, k.dtype, v.dtype):
        raise TypeError(f"q, k and v must have the same dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    dtype = torch.get_autocast_dtype(q.device.type)
    return Problem(q.to(dtype), k.to(dtype), v.to(dtype), *problem[3:])
