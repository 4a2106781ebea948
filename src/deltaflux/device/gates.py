"""Gate arithmetic and normalisation. Inside the kernels of the rule, the decay g is a base-2 logarithm."""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# 2^-160 is zero in float32, so raising g to it changes no decay and keeps running sums finite.
RESET = tl.constexpr(-160.0)
NORM_EPSILON = tl.constexpr(1e-6)


class Gates(NamedTuple):
    """Where one head of one sequence finds its gates."""

    g: tl.tensor
    beta: tl.tensor
    g_stride: tl.tensor
    beta_stride: tl.tensor
    rate: tl.tensor  # exp(A_log)
    bias: tl.tensor


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log(1 + y) with y = exp(-|x|), as 2 atanh(y / (2 + y)) so that tiny results keep their precision."""
    y = tl.exp2(-tl.abs(x) * LOG2_E)
    s = y / (2.0 + y)
    series = s * s * (2.0 / 13.0) + 2.0 / 11.0
    for i in tl.static_range(5):
        series = s * s * series + 2.0 / (9 - 2 * i)
    return tl.maximum(x, 0.0) + s * series


@triton.jit
def decay_gate(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """The natural logarithm of the decay, from the raw gate."""
    return -rate * softplus(a + bias)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(-x * LOG2_E))


@triton.jit
def decay_gate_gradients(
    a: tl.tensor, g: tl.tensor, rate: tl.tensor, bias: tl.tensor, grad_g: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """For g = `decay_gate`: the gradient of a, which sums to that of the bias, and the terms of that of A_log."""
    return -rate * sigmoid(a + bias) * grad_g, g * grad_g


@triton.jit
def sigmoid_gradient(x: tl.tensor) -> tl.tensor:
    return sigmoid(x) * sigmoid(-x)


@triton.jit
def is_tiny(beta: tl.tensor) -> tl.tensor:
    """Whether beta is too small for Z to be recovered from dV = beta Z."""
    return tl.abs(beta) < 2.0**-30


@triton.jit
def gate_parameters(A_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rate and the bias of one head or several."""
    rate = 1.0 if A_log is None else tl.exp2(tl.load(A_log + head).to(tl.float32) * LOG2_E)
    return rate, 0.0 if dt_bias is None else tl.load(dt_bias + head).to(tl.float32)


@triton.jit
def head_gates(
    g: tl.tensor,
    beta: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    g_strides: tl.tuple,
    beta_strides: tl.tuple,
    batch: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
) -> Gates:
    """Locate a head's gates in [B, T, HV] tensors, from token `start` on."""
    g += batch * g_strides[0] + start * g_strides[1] + head * g_strides[2]
    beta += batch * beta_strides[0] + start * beta_strides[1] + head * beta_strides[2]
    rate, bias = gate_parameters(A_log, dt_bias, head)
    return Gates(g, beta, g_strides[1], beta_strides[1], rate, bias)


@triton.jit
def load_gates(gates: Gates, token: tl.tensor, length: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """g and beta as they are stored. A kernel loads them a chunk ahead of `activate_gates`, which hides the latency."""
    present = token < length
    g = tl.load(gates.g + token * gates.g_stride, mask=present, other=0.0)
    return g, tl.load(gates.beta + token * gates.beta_stride, mask=present, other=0.0)


@triton.jit
def activate_gates(
    gates: Gates, g: tl.tensor, beta: tl.tensor, present: tl.tensor, RAW_GATE: tl.constexpr, BETA_RANGE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The base-2 decay and beta in float32. Both are zero for absent tokens, which then leave the state alone."""
    g, beta = g.to(tl.float32), beta.to(tl.float32)
    if RAW_GATE:
        g = decay_gate(g, gates.rate, gates.bias)
    if BETA_RANGE:
        beta = BETA_RANGE * sigmoid(beta)
    g *= LOG2_E
    g = tl.where(g < RESET, RESET, g)  # Unlike `maximum`, this keeps NaN.
    return tl.where(present, g, 0.0), tl.where(present, beta, 0.0)


@triton.jit
def inverse_norm(squares: tl.tensor) -> tl.tensor:
    """The factor that L2-normalises a row, from its sum of squares."""
    return tl.rsqrt(squares + NORM_EPSILON)


@triton.jit
def through_norm(gradient: tl.tensor, x: tl.tensor, along: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """A row's gradient, from the one that holds its `inverse_norm` fixed. `along` is that one's product with x."""
    return gradient - x * (along * factor * factor)


@triton.jit
def decay_parts(total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """2^total as keep + change. Near 1, keep is exactly 1, so that rounding does not build up over chunks."""
    x = total * (1.0 / LOG2_E)
    near = tl.abs(x) < 1.0 / 16.0
    series = x * (1.0 + x * (1.0 / 2.0 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * (1.0 / 120.0)))))
    return tl.where(near, 1.0, tl.exp2(total)), tl.where(near, series, 0.0)
