"""The `triton` back end: one kernel for both gates, which also serves as their backward pass."""

import triton
import triton.language as tl
from torch import Tensor

from deltaflux.device.gates import decay_gate, decay_gate_gradients, gate_parameters, sigmoid, sigmoid_gradient
from deltaflux.runtime.launch import Launch, dense_and_aligned, is_aligned
from deltaflux.runtime.rows import as_rows

_TILE = 512
_MOST_COLUMNS = 64


@triton.jit
def _load(
    x: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, inside: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    rows = x + row * strides[0]
    pointers = tl.multiple_of(rows, (16, 16)) + head if ALIGNED else rows + head * strides[1]
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["a", "a_row", "a_head", "b", "b_row", "b_head", "A_log", "dt_bias", "rows"])
def triton_gates(
    a: tl.tensor,
    a_row: tl.int64,
    a_head: tl.int64,
    b: tl.tensor,
    b_row: tl.int64,
    b_head: tl.int64,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    first_out: tl.tensor,
    second_out: tl.tensor,
    grad_g: tl.tensor,
    grad_beta: tl.tensor,
    sums: tl.tensor,
    rows: tl.int64,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Write g and beta. Or, given their gradients, write those of a and b, and each tile's part of the other two."""
    PARTS: tl.constexpr = (HEADS + COLUMNS - 1) // COLUMNS
    block = (tl.program_id(0) // PARTS).to(tl.int64)
    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.program_id(0) % PARTS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, place = (row < rows) & (head < HEADS), row * HEADS + head
    rate, bias = gate_parameters(A_log, dt_bias, tl.minimum(head, HEADS - 1))
    a = _load(a, (a_row, a_head), row, head, inside, ALIGNED)
    b = _load(b, (b_row, b_head), row, head, inside, ALIGNED)
    first, second = decay_gate(a, rate, bias), sigmoid(b)
    if grad_g is not None:
        grad_g = tl.load(grad_g + place, mask=inside, other=0.0).to(tl.float32)
        sums += block * 2 * HEADS + head
        first, terms = decay_gate_gradients(a, first, rate, bias, grad_g)
        tl.store(sums, tl.sum(terms, 0, keep_dims=True), mask=head < HEADS)
        tl.store(sums + HEADS, tl.sum(first, 0, keep_dims=True), mask=head < HEADS)
        second = sigmoid_gradient(b) * tl.load(grad_beta + place, mask=inside).to(tl.float32)
    tl.store(first_out + place, first, mask=inside)
    tl.store(second_out + place, second, mask=inside)


def _tile(heads: int) -> tuple[int, int]:
    """Rows and columns. Where heads have a large power of two as a factor, tiles need no padding."""
    factor = heads & -heads
    columns = min(factor if factor >= 16 else 1 << (heads - 1).bit_length(), _MOST_COLUMNS)
    return _TILE // columns, columns


def row_blocks(a: Tensor) -> int:
    return -(-(a.numel() // a.shape[-1]) // _tile(a.shape[-1])[0])


def plan(
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor | None,
    outputs: tuple[Tensor, Tensor],
    backward: tuple[Tensor, Tensor, Tensor] | tuple[None, None, None] = (None, None, None),
) -> Launch:
    """`backward` holds the gradients of g and beta, and float32 sums of shape [row_blocks, 2, HV]."""
    heads = a.shape[-1]
    (a_rows, a), (b_rows, b) = as_rows(a, heads), as_rows(b, heads)
    rows, columns = _tile(heads)
    parameters = (A_log.contiguous(), None if dt_bias is None else dt_bias.contiguous())
    return Launch(
        triton_gates,
        programs=row_blocks(a) * -(-heads // columns),
        arguments=(
            a,
            *a_rows.stride(),
            b,
            *b_rows.stride(),
            *parameters,
            *outputs,
            *map(dense_and_aligned, backward),
            len(a_rows),
        ),
        constants=(heads, rows, columns, is_aligned(a_rows) and is_aligned(b_rows)),
        warps=1,
    )
