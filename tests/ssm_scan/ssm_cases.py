"""Inputs for the state-space scan, and its comparison with the float64 loop."""

from functools import partial

import torch

from cases import BF16, DEVICE, FP16, FP32, FP64
from deltaflux.ops.ssm_scan import reference

TOLERANCE = {FP64: 1e-12, FP32: 1e-5, FP16: 2e-3, BF16: 6e-3}
GRADIENT_TOLERANCE = {FP64: 1e-11, FP32: 5e-5, FP16: 4e-3, BF16: 8e-3}


def matrix(kind, size, random):
    """A stable A that remembers for long enough that a fault in the carried state shows."""
    eye, band = torch.eye(size), 0.2 * random(size - 1)
    rotation = band.diag(1) - band.diag(-1)
    return {
        "tridiagonal": lambda: rotation - torch.logspace(0, -1.3, size).diag() + 0.01 * random(size - 1).diag(1),
        "dense": lambda: (random(size, size) / size**0.5).tril(-1).sub(0.8 * eye) + 0.1 * random(size, size) / size,
        "periodic": lambda: 0.3 * eye.roll(1, 0) + 0.2 * eye.roll(-2, 0) - 0.51 * eye,
        "defective": lambda: 0.01 * (torch.ones(size - 1).diag(-1) - eye),
        "rotating": lambda: 0.01 * (torch.arange(1, size) % 2).diag(1) - 0.01 * (torch.arange(1, size) % 2).diag(-1),
        "zero": lambda: 0 * eye,
    }[kind]()


def make(batch=2, tokens=21, D=5, N=7, P=3, kind="tridiagonal", dtype=FP32, delta_t=0.1, device=DEVICE, seed=0):
    random = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    tensors = {"u": random(batch, tokens, D), "A": matrix(kind, N, random), "B": random(N, D), "C": random(P, N) / N}
    inputs = {name: x.to(device, dtype) for name, x in tensors.items()}
    return inputs | {"delta_t": delta_t, "initial_state": random(batch, N).to(device, FP64 if dtype == FP64 else FP32)}


def exactly(inputs):
    """On the CPU, where a loop over tokens is quicker."""
    return {name: x.detach().cpu().double() if torch.is_tensor(x) else x for name, x in inputs.items()}


def assert_close(actual, expected, tolerance):
    for number, (x, y) in enumerate(zip(actual, expected, strict=True)):
        assert x.shape == y.shape, number
        assert (x.cpu().double() - y.cpu()).norm() <= tolerance * y.cpu().norm(), number


def assert_right(result, inputs):
    assert_close(result, reference.ssm_scan(**exactly(inputs)), TOLERANCE[inputs["u"].dtype])


def with_gradients(function, inputs, results=(0, 1)):
    """The results, and then the gradient of every tensor from a weighted sum of some of them."""
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items() if torch.is_tensor(x)}
    outputs, generator = function(**inputs | leaves), torch.Generator().manual_seed(1)
    loss = sum(
        (outputs[i] * torch.randn(outputs[i].shape, generator=generator).bfloat16().to(outputs[i])).sum()
        for i in results
    )
    return *(x.detach() for x in outputs), *torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)


def assert_right_with_gradients(function, inputs, results=(0, 1)):
    actual, dtype = with_gradients(function, inputs, results), inputs["u"].dtype
    expected = with_gradients(reference.ssm_scan, exactly(inputs), results)
    assert_close(actual[:2], expected[:2], TOLERANCE[dtype])
    assert_close(actual[2:], expected[2:], GRADIENT_TOLERANCE[dtype])
