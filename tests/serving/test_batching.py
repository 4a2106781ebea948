"""Continuous batching: whatever else is going on, each request gets what it would get alone."""

import random

import pytest
import torch
from engine import ROWS, VOCABULARY, Engine, Layer, Request
from pool_cases import BACKENDS, require

from cases import BF16, DEVICE, FP32, TOLERANCE, assert_same_bits
from deltaflux.bench.accuracy import relative_error
from deltaflux.runtime.dispatch import why_unusable


def make_requests(seed, count):
    """Most prompts start like another."""
    rng, requests = random.Random(seed), []
    shared = rng.choices(range(VOCABULARY), k=130)
    for n in range(count):
        prompt = shared[: (130, 0, 70)[n % 3]] + rng.choices(range(VOCABULARY), k=rng.choice([1, 5, 40]))
        tokens = prompt + rng.choices(range(VOCABULARY), k=rng.randint(3, 12 if DEVICE.type == "cpu" else 40))
        requests.append(Request(tokens, len(prompt), rng.randint(0, 2 * n), random.Random(rng.random())))
    return requests


def outputs_of(request):
    """The positions after the cached prefix, and their outputs."""
    positions = sorted(request.outputs)
    assert positions == [*range(positions[0], len(request.tokens))]
    return positions, torch.stack([request.outputs[place] for place in positions])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("deferred", "invariant"), [(False, True), (True, False), (True, True)])
def test_each_request_equals_itself_alone(backend, deferred, invariant, monkeypatch):
    require(backend)
    if invariant and (backend, DEVICE.type) in (("triton", "cpu"), ("torch", "cuda")):
        pytest.skip("too slow")
    if backend == "triton" and not why_unusable("hopper", DEVICE) and not (deferred and invariant):
        pytest.skip("decode has the same kernels with hopper")
    seed, count = 2 * deferred + invariant, 2 * ROWS if DEVICE.type == "cpu" else 20
    layer = Layer(BF16 if DEVICE.type == "cuda" else FP32)
    engine, requests = Engine(layer, deferred, backend, invariant), make_requests(seed, count)
    engine.warmup()
    assert engine.pool.isnan().all()
    assert engine.conv_pool.isnan().all()
    if DEVICE.type == "cuda":
        monkeypatch.setattr("deltaflux.runtime.launch.Launch.compile", lambda self: pytest.fail("not warmed up"))
        engine.capture()
    engine.serve(requests, seed)
    assert engine.events == {"prefix reused", "prompt continued", "all rejected", "some rejected"}
    assert engine.pool[0].isnan().all()

    for request, again in zip(requests, make_requests(seed, count), strict=True):
        positions, o = outputs_of(request)
        exact = layer.exact(request.tokens)[positions]
        for part in (slice(None), slice(request.prompt - positions[0], None)):
            assert relative_error(o[part], exact[part], 1) <= TOLERANCE[o.dtype]
        if invariant:
            Engine(layer, deferred, backend, invariant).serve([again], seed)
            assert_same_bits(o, outputs_of(again)[1][positions])
