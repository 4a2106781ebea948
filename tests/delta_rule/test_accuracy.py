"""Every back end against the float64 recurrence."""

from functools import cache, partial
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch

from cases import BF16, CASES, DEVICE, FP16, FP32, GROWING, PER_TOKEN, TOLERANCE, Case, assert_right, error_of, to
from deltaflux import chunk_gated_delta_rule, reference
from deltaflux.bench.accuracy import result_error
from deltaflux.bench.inputs import exact_result
from similar_keys import one_head, plain_chunked, similar_keys

each_dtype = pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)


@pytest.mark.parametrize("name", CASES)
def test_case(run, name):
    inputs = CASES[name].inputs()
    assert_right(run(inputs), inputs)


def test_the_reference_on_a_worked_example():
    # S = 2, so S = 1 after the decay; k = 2 recalls 2, and writes 2 * 0.25 * (6 - 2) = 2; o = 10 * 3 * 3.
    q, k, v = (torch.full((1, 1, 1, 1), x) for x in (3.0, 2.0, 6.0))
    g, beta = torch.full((1, 1, 1), 0.5, dtype=torch.float64).log(), torch.full((1, 1, 1), 0.25)
    o, state = reference.gated_delta_rule(q, k, v, g, beta, 10, torch.full((1, 1, 1, 1), 2.0), True)
    assert (o.item(), state.item()) == pytest.approx((90, 3), rel=1e-14)


@each_dtype
@pytest.mark.parametrize("beta", [0.835, 1, 1.9])
@pytest.mark.parametrize("cosine", [1, 0.99])
def test_similar_keys(run, cosine, beta, dtype):
    heads = range(16 if DEVICE.type == "cuda" else 1)
    case = similar_keys(cosine, beta, dtype, len(heads))
    result, inputs = run(case.inputs()), case.inputs("cpu")
    exact = reference.gated_delta_rule(**inputs)
    ours = torch.tensor([result_error(one_head(result, head), one_head(exact, head)) for head in heads])
    if dtype == FP32:
        assert ours.max() <= TOLERANCE[FP32]
    else:
        # With beta = 1.9, the error of either implementation varies fiftyfold from key to key.
        plain = torch.tensor([result_error(plain_chunked(inputs, head), one_head(exact, head)) for head in heads])
        assert ours.median() <= max(TOLERANCE[dtype], 2 * plain.median())
        assert ours.max() <= max(TOLERANCE[dtype], 2 * plain.max())


def test_a_state_that_outgrows_float16_within_a_chunk(run):
    """Unnormalised keys make the inverse overflow float16, while the result fits bfloat16."""
    inputs = GROWING.inputs()
    result = run(inputs)
    assert result[0].abs().max() > 1e8
    assert error_of(result, inputs) <= 20 * 2**-8  # Each of 20 tokens multiplies the error by its own rounding.


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_minus_infinity_forgets_any_state(run, dtype):
    inputs = Case(dtype=dtype).inputs()
    inputs["g"][:, 0] = -torch.inf
    inputs["initial_state"] *= 1e30
    assert_right(run(inputs), inputs)


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("g", [0, -1e-5])
def test_rounding_does_not_build_up_over_a_long_memory(run, g, dtype):
    def edit(x):
        x["g"].fill_(g)
        x["beta"].fill_(0.001)
        x["v"][:, 4096:] *= 1e-4

    inputs = Case(tokens=65536, heads=1, dtype=dtype, edit=edit).inputs()
    assert result_error(run(inputs), exact_result(inputs)) <= TOLERANCE[dtype]


@pytest.mark.parametrize("name", [None, pytest.param("triton", marks=pytest.mark.gpu)], ids=["default", "triton"])
def test_splitting_a_long_memory_does_not_raise_the_error(name):
    """Early values are 1e4 times the later ones. With `batch_invariant`, the library does not split the sequence."""
    sizes = {} if DEVICE.type == "cuda" else {"dtype": FP32}
    inputs = Case(tokens=65536, heads=1, **sizes).inputs()
    inputs["g"].zero_(), inputs["beta"].fill_(0.001), inputs["v"][:, 4096:].mul_(1e-4)
    rule, exact = partial(chunk_gated_delta_rule, backend=name), exact_result(inputs)
    state, outputs = inputs["initial_state"], []
    for rows in zip(*(inputs[x].split(5000, 1) for x in PER_TOKEN), strict=True):
        o, state = rule(*rows, initial_state=state, output_final_state=True)
        outputs.append(o)
    whole, by_the_library, by_the_caller = (
        result_error((o[:, 4096:], state), (exact[0][:, 4096:], exact[1]))
        for o, state in (rule(**inputs, batch_invariant=True), rule(**inputs), (torch.cat(outputs, 1), state))
    )
    assert whole <= TOLERANCE[o.dtype]
    assert by_the_library <= 1.25 * whole
    assert by_the_caller <= 1.25 * whole


@cache
def captured_from_qwen():
    """What a Qwen3.5 layer with random weights and slow decay passes to the rule, reading Python's manual."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
    from transformers.models.qwen3_5.configuration_qwen3_5 import Qwen3_5TextConfig

    key_heads, tokens = (16, 2048) if DEVICE.type == "cuda" else (1, 200)
    config = Qwen3_5TextConfig(hidden_size=256, linear_num_key_heads=key_heads, linear_num_value_heads=2 * key_heads)
    captured = {}

    def capture(q, k, v, g, beta, **options):
        captured.update(q=q, k=k, v=v, g=g, beta=beta, use_qk_l2norm_in_kernel=options["use_qk_l2norm_in_kernel"])
        return v, None

    with torch.random.fork_rng([]), torch.no_grad(), mock.patch.object(qwen, "torch_chunk_gated_delta_rule", capture):
        torch.manual_seed(0)
        layer = qwen.Qwen3_5GatedDeltaNet(config, layer_idx=0)
        layer.A_log.copy_(torch.linspace(-7, -3, len(layer.A_log)))
        layer(torch.nn.Embedding(256, 256)(torch.tensor([list(topics["types"].encode()[:tokens])])))
    return captured


@each_dtype
def test_inputs_captured_from_a_qwen_layer(run, dtype):
    inputs = to(DEVICE, captured_from_qwen()) | {"output_final_state": True}
    inputs |= {name: inputs[name].to(dtype) for name in ("q", "k", "v", "beta")}
    assert inputs["k"].shape[3] == 128
    result = run(inputs)
    assert result_error(result, reference.gated_delta_rule(**inputs)) <= TOLERANCE[dtype]
