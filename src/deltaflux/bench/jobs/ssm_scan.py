"""The jobs of the state-space scan, and its baselines in plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import deltaflux
from deltaflux.bench.accuracy import worst_error
from deltaflux.bench.job import Inputs, Job, Problems, training_step, with_keywords
from deltaflux.bench.timing import Call

Scan = Callable[[Tensor, Tensor], Tensor]  # From x [batch, T, N] and M^T to the states h_t = M h_{t-1} + x_t.

SHAPES = ((8, 1024, 64, 64), (8, 4096, 256, 256), (4, 2048, 512, 1024))  # batch, T, D = P, N
_LEAVES = ("u", "A", "B", "C")


def _doubling(x: Tensor, power: Tensor) -> Tensor:
    for level in range((x.shape[1] - 1).bit_length()):
        power, shift = power @ power if level else power, 2**level
        x = torch.cat([x[:, :shift], x[:, shift:] + x[:, :-shift] @ power], 1)
    return x


def _two_pass(x: Tensor, power: Tensor) -> Tensor:
    """Merge neighbouring steps, recurse, and fill in the states between."""
    batch, tokens, size = x.shape
    if tokens <= 4:
        return _loop(x, power)
    pairs = torch.nn.functional.pad(x, (0, 0, 0, 1)) if tokens % 2 else x
    even, odd = pairs.view(-1, 2, size).unbind(1)
    odd = _two_pass(torch.addmm(odd, even, power).view(batch, -1, size), power @ power)
    before = torch.nn.functional.pad(odd, (0, 0, 1, -1)).view(-1, size)
    states = torch.stack([torch.addmm(even, before, power).view_as(odd), odd], 2).view(batch, -1, size)
    return states[:, :tokens] if tokens % 2 else states


def _loop(x: Tensor, power: Tensor) -> Tensor:
    states = [*x.unbind(1)]
    for token in range(1, len(states)):
        states[token] = torch.addmm(states[token], states[token - 1], power)
    return torch.stack(states, 1)


def _baseline(scan: Scan, u: Tensor, A: Tensor, B: Tensor, C: Tensor, delta_t: float) -> tuple[Tensor, Tensor]:
    """Both projections are single products over all tokens."""
    states = scan(u @ (delta_t * B).mT, torch.eye(len(A), dtype=A.dtype, device=A.device) + delta_t * A.mT)
    return states @ C.mT, states[:, -1]


def _inputs(shape: tuple[int, ...], dense: bool, dtype: torch.dtype, device: torch.device) -> Inputs:
    """A stable A: tridiagonal, with modes that forget over 2 to 4,096 tokens, or that in a random basis."""
    batch, tokens, width, size = shape
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    coupling = 0.1 * random(size - 1)
    A = torch.diag(-10 * torch.logspace(-1, -12, size, 2, device=device)) + coupling.diag(1) - coupling.diag(-1)
    A -= 0.1 * coupling.square().max() * 2 * torch.eye(size, device=device)  # What Euler steps add to a rotation.
    if dense:
        basis = torch.linalg.qr(random(size, size).cpu())[0].to(device)
        A = basis @ A @ basis.mT
    tensors = (random(batch, tokens, width), A, random(size, width) / width**0.5, random(width, size) / size**0.5)
    return {name: x.to(dtype) for name, x in zip(_LEAVES, tensors, strict=True)} | {"delta_t": 0.1}


def _problems(gpu: bool) -> Problems:
    longer = [(batch, 10 * tokens, *widths) for batch, tokens, *widths in SHAPES[: 3 if gpu else 1]]
    rows = [(shape, False) for shape in (*SHAPES, *longer)] + [(shape, True) for shape in SHAPES]
    return {
        "{}x{} D={} N={} ".format(*shape) + ("dense" if dense else "tridiagonal"): partial(_inputs, shape, dense)
        for shape, dense in rows
    }


def _bind_training(function: Callable[..., Any], inputs: Inputs) -> Call:
    return training_step(function, inputs, _LEAVES, upstream=inputs["u"].flip(1))


def _job(bind: Callable[[Callable[..., Any], Inputs], Call]) -> Job:
    def checker(inputs: Inputs) -> Callable[[Any], float]:
        """The worst result or gradient, against float64."""
        exact: Any = bind(partial(_baseline, _two_pass), inputs | {x: inputs[x].double() for x in _LEAVES})()
        return partial(worst_error, expected=exact)

    def peer(on_gpu: Scan, on_cpu: Scan, inputs: Inputs) -> Call:
        return bind(partial(_baseline, on_gpu if inputs["u"].is_cuda else on_cpu), inputs)

    # Launches make the loop far slower on a GPU, and extra work makes doubling so on a CPU.
    peers = {"two-pass": partial(peer, _two_pass, _two_pass), "doubling (GPU) or loop": partial(peer, _doubling, _loop)}
    return Job(deltaflux.ssm_scan, _problems, peers, checker, bind, dtype=torch.float32)


JOBS = {"ssm-scan": _job(with_keywords), "ssm-train": _job(_bind_training)}
