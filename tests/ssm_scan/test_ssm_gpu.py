"""The scan's kernels at sizes that only a GPU runs."""

import pytest
import torch
from ssm_cases import assert_close, assert_right, assert_right_with_gradients, make, with_gradients

from cases import BF16, FP16, assert_same_bits
from deltaflux import ssm_scan
from large import large

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "case",
    [
        {"D": 64, "N": 64, "P": 64, "batch": 8, "tokens": 1024},
        {"D": 256, "N": 256, "P": 256, "batch": 5, "tokens": 777},
        {"D": 256, "N": 256, "P": 256, "batch": 300, "tokens": 9, "kind": "dense"},
        {"D": 100, "N": 1000, "P": 129, "tokens": 300, "kind": "periodic"},
        {"D": 128, "N": 128, "P": 128, "tokens": 500, "dtype": BF16},
        {"D": 128, "N": 128, "P": 128, "tokens": 500, "dtype": FP16},
    ],
    ids=str,
)
def test_wide_states(case):
    inputs = make(**case)
    assert_right_with_gradients(ssm_scan, inputs)
    inputs["u"] = inputs["u"][:, :1]
    assert_right(ssm_scan(**inputs), inputs)


@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize("kind", ["rotating", "defective"])
def test_65536_tokens_of_wide_states(size, kind):
    inputs = make(1, 65536, size, size, size, kind)
    wide = {name: x.double() if torch.is_tensor(x) else x for name, x in inputs.items()}
    assert_close(with_gradients(ssm_scan, inputs), with_gradients(ssm_scan, wide), 1e-5)


@pytest.mark.parametrize("size", [64, 256])
def test_a_graph_follows_new_values_even_to_an_unstable_mode(size):
    inputs, graph = make(2, 600, size, size, size), torch.cuda.CUDAGraph()
    ssm_scan(**inputs)
    with torch.cuda.graph(graph):
        result = ssm_scan(**inputs)
    inputs["A"][0], inputs["B"][0], inputs["initial_state"][:, 0] = 0, 0, 0
    for rate in (-1.0, 20.0, -2.0):
        inputs["A"][0, 0] = rate
        graph.replay()
        assert_right(result, inputs)


@pytest.mark.parametrize("size", [64, 256])
def test_equal_bits_beside_a_busy_stream(size):
    inputs, stream = make(8, 2048, size, size, size), torch.cuda.Stream()
    first, busy = ssm_scan(**inputs), torch.ones(4096, 4096, device="cuda", dtype=BF16)
    for _ in range(100):
        with torch.cuda.stream(stream):
            busy @ busy
        assert_same_bits(ssm_scan(**inputs), first)


@large
def test_offsets_beyond_32_bits():
    inputs = make(1, 8, 64, 64, 64)
    inputs |= {"u": torch.randn(1, 70_000, 64, device="cuda").expand(500, -1, -1), "initial_state": None}
    y, state = ssm_scan(**inputs)
    assert y.numel() > 2**31
    assert_same_bits((y[-1], state[-1]), (y[0], state[0]))
