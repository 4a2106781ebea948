"""The convolution that gives a layer its q, k and v apart, against float64."""

from functools import partial

import pytest
import torch

from cases import BF16, DEVICE, FP32
from deltaflux.ops.causal_conv.problem import Problem
from deltaflux.ops.causal_conv.reference import causal_conv1d
from deltaflux.ops.causal_conv.split import causal_conv1d_split
from pointwise import assert_rounded, backend, exact, poison, with_gradients  # noqa: F401


def make(keys, values, batch=1, tokens=7, offsets=None, dtype=BF16, seed=0):
    random, channels = partial(torch.randn, generator=torch.Generator().manual_seed(seed)), 2 * keys + values
    return {
        "x": random(batch, tokens, channels).to(DEVICE, dtype),
        "weight": random(channels, 4).to(DEVICE),
        "bias": random(channels).to(DEVICE) if dtype == FP32 else None,
        "cu_seqlens": None if offsets is None else torch.tensor(offsets, device=DEVICE),
        "keys": keys,
        "activation": "silu",
    }


def definition(keys, **inputs):
    return causal_conv1d(**inputs)[0].tensor_split((keys, 2 * keys), 2)


def compare(function, inputs):
    assert_rounded(with_gradients(function, inputs), with_gradients(definition, exact(inputs)))


CASES = {
    "in-parts": {"keys": 512, "values": 515, "batch": 2},
    "packed": {"keys": 512, "values": 24, "offsets": (1, 3, 3, 6), "dtype": FP32},
    "joined": {"keys": 24, "values": 40},
}
LARGE = {"keys": 2048, "values": 4096, "batch": 2, "tokens": 1001}


@pytest.mark.parametrize("case", [*CASES.values(), pytest.param(LARGE, marks=pytest.mark.gpu)], ids=[*CASES, "large"])
def test_results_and_gradients(backend, case, monkeypatch):  # noqa: F811
    poison(monkeypatch, Problem)
    for seed in range(2):  # The second call is replayed.
        compare(partial(causal_conv1d_split, backend=backend), make(**case, seed=seed))


def test_x_that_is_dense_along_time(backend):  # noqa: F811
    inputs = make(512, 24, tokens=21)
    compare(partial(causal_conv1d_split, backend=backend), inputs | {"x": inputs["x"].mT.contiguous().mT})


def test_a_part_without_a_gradient(backend):  # noqa: F811
    def without_k(function, **inputs):
        return function(**inputs)[::2]

    inputs, ours = make(**CASES["in-parts"]), partial(causal_conv1d_split, backend=backend)
    expected = with_gradients(partial(without_k, definition), exact(inputs))
    assert_rounded(with_gradients(partial(without_k, ours), inputs), expected)


def test_compiled(compile_fully):
    compare(compile_fully(causal_conv1d_split), make(**CASES["packed"]))
