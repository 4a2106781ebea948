"""The launches of a call. The backward pass is the same scan, transposed and in reverse, and three sums over tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from deltaflux.ops.ssm_scan.portable import outer, powers, project, sweep
from deltaflux.ops.ssm_scan.portable.config import Machine, Tile
from deltaflux.ops.ssm_scan.portable.tiles import BLOCK, CONTROL_WORDS
from deltaflux.ops.ssm_scan.problem import Problem, padded
from deltaflux.runtime.launch import Launch, is_aligned

_BLOCK = BLOCK.value


class _Weights(NamedTuple):
    """What the first two launches make for the others."""

    inward: Tensor  # [2, N, D]: the planes of the projection into the state
    outward: Tensor  # [2, P, N]
    exact: Tensor  # [2, N, N]: the last two powers in float64
    planes: Tensor  # [levels + 1, 2, N, N]
    diagonals: Tensor  # [levels + 1, N]
    used: Tensor  # [levels + 1, blocks]: whether each block of a power is not zero
    control: Tensor


def _strided(x: Tensor | None, *axes: int) -> tuple[Tensor | int | None, ...]:
    """A tensor and its strides along some axes, as kernels take them."""
    return x, *(0 if x is None else x.stride(axis) for axis in axes)


def _weights(problem: Problem, reverse: bool, levels: int, machine: Machine) -> tuple[list[Launch], _Weights]:
    matrices = (problem.A, problem.C, problem.B) if reverse else (problem.A, problem.B, problem.C)
    axes = (1, 0) if reverse else (0, 1)
    sizes = matrices[1].shape[axes[1]], len(problem.A), matrices[2].shape[axes[0]]
    D, N, P = map(padded, sizes)

    def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return problem.u.new_empty(shape, dtype=dtype)

    weights = _Weights(
        new(2, N, D),
        new(2, P, N),
        new(2, N, N, dtype=torch.float64),
        new(levels + 1, 2, N, N),
        new(levels + 1, N),
        new(levels + 1, (N // _BLOCK) ** 2, dtype=torch.int32),
        new(CONTROL_WORDS.value, dtype=torch.int32),
    )
    strided = (value for matrix in matrices for value in _strided(matrix, *axes))
    first = Launch(
        powers.triton_ssm_weights,
        programs=N * (N + D + P) // _BLOCK**2,
        arguments=(*strided, problem.step, problem.delta_t, *weights, int(reverse), levels),
        constants=(*sizes, machine.precision()),
        warps=4,
        scratch=weights,
    )
    tile = machine.squaring(N)
    second = Launch(
        powers.triton_ssm_powers,
        programs=2 * min((N // tile.rows) ** 2, machine.gpu.processors),
        arguments=(*weights[2:], levels),
        constants=(N, tile.rows, machine.precision(), machine.hopper),
        warps=tile.warps,
        stages=machine.stages,
    )
    return [first, second], weights


def scan(
    problem: Problem,
    given: tuple[Tensor, Tensor | None],
    results: tuple[Tensor, Tensor | None],
    states: Tensor,
    machine: Machine,
    reverse: bool = False,
    keep_states: bool = False,
) -> list[Launch]:
    """From tokens and a state to tokens and a state: u and h to y and h, or in reverse their gradients."""
    (x, edge), (batch, tokens, _), size, width = given, problem.u.shape, len(problem.A), states.shape[2]
    schedule = machine.sweep(batch, tokens, width)
    launches, weights = _weights(problem, reverse, schedule.levels, machine)
    counts, precision, outputs = (batch, tokens, int(reverse)), machine.precision(x.dtype), results[0].shape[2]
    inward, outward = machine.projection(width), machine.projection(padded(outputs))

    def tasks(rows: int, columns: int, tile: Tile) -> int:
        return -(-batch * rows // tile.rows) * (columns // tile.columns)

    return [
        *launches,
        Launch(
            project.triton_ssm_project_in,
            programs=tasks(tokens + 1, width, inward),
            arguments=(*_strided(x, 0, 1, 2), *_strided(edge, 0, 1), weights.inward, states, *counts),
            constants=(x.shape[2], size, *inward[:2], is_aligned(x), precision, machine.hopper),
            warps=inward.warps,
            stages=machine.stages,
            dependent=machine.hopper,
            scratch=() if keep_states else (states,),
        ),
        Launch(
            sweep.triton_ssm_sweep,
            programs=min(2 * tasks(-(-tokens >> schedule.bits), width, schedule.tile), schedule.programs),
            arguments=(states, *weights[3:], *counts),
            constants=(width, schedule.bits, *schedule.tile[:2], machine.precision()),
            warps=schedule.tile.warps,
            stages=machine.stages,
        ),
        Launch(
            project.triton_ssm_project_out,
            programs=tasks(tokens + 1, padded(outputs), outward),
            arguments=(states, weights.outward, *results, *counts),
            constants=(size, outputs, *outward[:2], precision),
            warps=outward.warps,
            stages=machine.stages,
        ),
    ]


def token(problem: Problem, outputs: tuple[Tensor, Tensor], machine: Machine) -> list[Launch]:
    """One token needs no weights made for it."""
    u, A, B, C, step, state, delta_t, _ = problem

    def half(x: Tensor, W: Tensor, h: Tensor | None, time: tuple[Tensor | None, float], out: Tensor) -> Launch:
        operands = (x, W, h, None if h is None else A)
        aligned = all(is_aligned(operand) for operand in operands if operand is not None)
        return Launch(
            project.triton_ssm_token,
            programs=-(-len(x) // 16) * -(-len(W) // 16),
            arguments=(*(value for operand in operands for value in _strided(operand, 0, -1)), *time, out, len(x)),
            constants=(W.shape[1], len(W), aligned, machine.precision()),
            warps=8,
            stages=machine.stages,
        )

    return [half(u, B, state, (step, delta_t), outputs[1]), half(outputs[1], C, None, (None, 1.0), outputs[0])]


def _shares(matrix: Tensor) -> int:
    return -(-matrix.numel() // outer.TOTAL_BLOCK.value)


def backward(
    problem: Problem, states: Tensor, given: tuple[Tensor, Tensor | None], machine: Machine
) -> tuple[list[Launch], list[Tensor | None]]:
    """The launches, and the gradients of the problem's tensors. That of the time step is in shares, to be summed."""
    u, A, B, C, step, initial_state, delta_t, _ = problem
    du, dA, dB, dC = (x.new_empty(x.shape) for x in (u, A, B, C))
    dh = None if initial_state is None else initial_state.new_empty(initial_state.shape)
    shares = None if step is None else states.new_empty(_shares(A) + _shares(B))
    adjoints, tokens, rows = torch.empty_like(states), u.shape[1], u.shape[0] * u.shape[1]

    def matrix_gradient(left: tuple[Tensor, int], right: tuple[Tensor, int], out: Tensor, *rest: Any) -> list[Launch]:
        """`left` and `right` are tensors with the rows of their first tokens. `rest` is for the second kernel."""
        (height, width), tile = out.shape, machine.outer(*out.shape)
        tiles = -(-height // tile.rows) * -(-width // tile.columns)
        span = max(-(-rows // (_BLOCK * max(1, machine.gpu.processors // tiles))), 4) * _BLOCK
        parts = states.new_empty(-(-rows // span), height, width)
        operands = (value for x, row in (left, right) for value in (x, row * x.stride(1), *x.stride()))
        aligned = is_aligned(left[0]) and is_aligned(right[0])
        return [
            Launch(
                outer.triton_ssm_outer,
                programs=len(parts) * tiles,
                arguments=(*operands, parts, rows, tokens, span),
                constants=(height, width, *tile[:2], aligned, u.dtype == torch.float32),
                warps=tile.warps,
                stages=machine.stages,
                scratch=(parts,),
            ),
            Launch(outer.triton_ssm_total, _shares(out), (parts, len(parts), out, *rest), (height, width), warps=4),
        ]

    launches = [
        *scan(problem, given, (du, dh), adjoints, machine, reverse=True),
        *matrix_gradient((adjoints, 1), (states, 0), dA, step, delta_t, *_strided(A, 0, 1), shares, 0),
        *matrix_gradient((adjoints, 1), (u, 0), dB, step, delta_t, *_strided(B, 0, 1), shares, _shares(A)),
        *matrix_gradient((given[0], 0), (states, 1), dC, None, 1.0, *_strided(C, 0, 1), None, 0),
    ]
    return launches, [du, dA, dB, dC, shares, dh]
