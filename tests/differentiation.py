"""Gradients of the gated delta rule, and their check against float64."""

import torch

from cases import to
from deltaflux import reference
from deltaflux.bench.accuracy import GRADIENT_TOLERANCE, relative_error

HEAD_AXIS = {"q": 2, "k": 2, "v": 2, "initial_state": 1, "g": 2, "beta": 2, "A_log": 0, "dt_bias": 0}


def tolerance(name, dtype):
    return GRADIENT_TOLERANCE[dtype][name not in ("q", "k", "v", "initial_state")]


def _run(function, inputs):
    leaves = {name: inputs[name].detach().requires_grad_() for name in HEAD_AXIS if inputs.get(name) is not None}
    return leaves, [x for x in function(**inputs | leaves) if x is not None]


def _pull_back(leaves, results, upstream):
    upstream = [x.to(result) for x, result in zip(upstream, results, strict=True)]
    computed = torch.autograd.grad(results, [*leaves.values()], upstream, materialize_grads=True)
    return dict(zip(leaves, computed, strict=True))


def gradients(function, inputs, upstream):
    return _pull_back(*_run(function, inputs), upstream)


def exact_gradients(inputs, function=reference.gated_delta_rule):
    """The results' gradients, which every dtype can hold, and the inputs' in float64.

    A head's dA_log and ddt_bias are single numbers. Under pure noise they are sums of random sign, which can come
    arbitrarily near zero, so with raw gates the results' gradients also have a part along the results.
    """
    leaves, results = _run(function, inputs | {n: inputs[n].double() for n in HEAD_AXIS if inputs.get(n) is not None})
    generator, upstream = torch.Generator(inputs["v"].device).manual_seed(1), []
    for x in (result.detach() for result in results):
        noise = torch.randn(x.shape, generator=generator, device=x.device)
        upstream.append((noise + x / x.square().mean().sqrt() if "A_log" in inputs else noise).bfloat16().half())
    return upstream, _pull_back(leaves, results, upstream)


def assert_right_gradients(function, inputs, expected=None):
    upstream, exact = expected or exact_gradients(to("cpu", inputs))
    for name, actual in gradients(function, inputs, upstream).items():
        assert (actual.shape, actual.dtype) == (inputs[name].shape, inputs[name].dtype)
        error = relative_error(actual.to(exact[name].device), exact[name], HEAD_AXIS[name])
        assert error <= tolerance(name, inputs["v"].dtype), name
