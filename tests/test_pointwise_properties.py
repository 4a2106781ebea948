"""Drawn calls of the convolution, the norm and the gates."""

from functools import partial
from itertools import pairwise

import torch

from cases import BF16, DEVICE, FP16, FP32, assert_same_bits
from deltaflux import causal_conv1d, causal_conv1d_update, gated_delta_gates, gated_rms_norm, reference
from pointwise import assert_rounded, backend, exact, with_gradients  # noqa: F401
from strategies import (
    ON_GPU,
    dtypes,
    each_kind,
    given,
    laid_out,
    lengths,
    packings,
    seeds,
    st,
    with_laid_out_gradients,
)

MOST_TOKENS = 1500 if ON_GPU else 100
leading_axes = st.lists(st.integers(1, 40 if ON_GPU else 5), min_size=1, max_size=3)


def draw_random(data):
    generator = torch.Generator().manual_seed(data.draw(seeds, label="seed"))
    return lambda dtype, *shape: None if dtype is None else torch.randn(shape, generator=generator).to(DEVICE, dtype)


def assert_right(data, function, definition, inputs):
    strided = laid_out(data, inputs)
    assert_rounded(
        with_gradients(with_laid_out_gradients(data, function), strided), with_gradients(definition, exact(inputs))
    )
    assert_same_bits(*[[x for x in call.values() if torch.is_tensor(x)] for call in (strided, inputs)])


# Channels, width, the state's length less the width, the dtypes of x, the weight and the bias, and the activation.
conv_kinds = each_kind(
    {"bf16": (24, 4, 0, BF16, FP32, FP32, "silu"), "fp32": (333, 3, -1, FP32, FP32, None, None)},
    st.tuples(
        st.integers(4, 70),
        st.integers(1, 8),
        st.integers(-1, 2),
        *(dtypes, dtypes, st.none() | dtypes),
        st.sampled_from(["silu", None]),
    ),
)


def draw_conv(data, kinds, packed):
    channels, width, spare, dtype, weight, bias, activation = data.draw(kinds, label="kind")
    random, offsets = draw_random(data), None
    if packed:
        tokens, offsets = data.draw(packings(MOST_TOKENS), label="packing").values()
        batch, sequences, offsets = 1, len(offsets) - 1, torch.tensor(offsets, device=DEVICE)
    else:
        batch = sequences = data.draw(st.integers(1, 3), label="batch")
        tokens = data.draw(lengths(MOST_TOKENS // batch), label="tokens")
    return {
        "x": random(dtype, batch, tokens, channels),
        "weight": random(weight, channels, width),
        "bias": random(bias, channels),
        "initial_state": random(dtype, sequences, channels, width + spare),
        "cu_seqlens": offsets,
        "activation": activation,
        "output_final_state": True,
    }


@conv_kinds
@given(st.data())
def test_convolution(backend, kinds, data):  # noqa: F811
    inputs = draw_conv(data, kinds, packed=ON_GPU or data.draw(st.booleans()))
    assert_right(data, partial(causal_conv1d, backend=backend), reference.causal_conv1d, inputs)


@conv_kinds
@given(st.data())
def test_splitting_a_convolution_anywhere_changes_nothing(backend, kinds, data):  # noqa: F811
    inputs = draw_conv(data, kinds, packed=False)
    first, rest = inputs["x"].tensor_split([data.draw(lengths(inputs["x"].shape[1]), label="cut")], 1)
    y, state = causal_conv1d(**inputs | {"x": first}, backend=backend)
    update = laid_out(data, {"x": rest, "state": state}) | {x: inputs[x] for x in ("weight", "bias", "activation")}
    y = torch.cat([y, causal_conv1d_update(**update, backend=backend)], 1)
    assert_rounded((y, update["state"]), reference.causal_conv1d(**inputs))


@conv_kinds
@given(st.data())
def test_a_packed_convolution_equals_running_alone(backend, kinds, data):  # noqa: F811
    inputs = draw_conv(data, kinds, packed=True)
    y, state = causal_conv1d(**inputs, backend=backend)
    for n, (start, end) in enumerate(pairwise(inputs["cu_seqlens"].tolist())):
        own = {"x": inputs["x"][:, start:end], "initial_state": inputs["initial_state"][n : n + 1], "cu_seqlens": None}
        alone = causal_conv1d(**inputs | own, backend=backend)
        assert_rounded((y[:, start:end], state[n : n + 1]), [x.double() for x in alone])


# The width, the dtypes of x, the gate and the weight, and the activation.
@each_kind(
    {"128": (128, BF16, BF16, FP32, "silu"), "192": (192, FP16, FP16, FP32, "sigmoid")},
    st.tuples(st.integers(4, 300), dtypes, dtypes, st.none() | dtypes, st.sampled_from(["silu", "sigmoid"])),
)
@given(st.data())
def test_norm(backend, kinds, data):  # noqa: F811
    width, x, gate, weight, activation = data.draw(kinds, label="kind")
    random, shape = draw_random(data), (*data.draw(leading_axes, label="rows"), width)
    inputs = {"x": random(x, *shape), "gate": random(gate, *shape), "weight": random(weight, width)}
    inputs |= {"activation": activation, "eps": data.draw(st.sampled_from([1e-6, 0.0, 0.5]), label="eps")}
    assert_right(data, partial(gated_rms_norm, backend=backend), reference.gated_rms_norm, inputs)


# The heads, and the dtypes of a, b, A_log and dt_bias.
@each_kind(
    {"32": (32, BF16, BF16, FP32, FP32), "30": (30, FP32, FP32, FP32, FP32)},
    st.tuples(st.integers(4, 70), dtypes, dtypes, dtypes, st.none() | dtypes),
)
@given(st.data())
def test_gates(portable_backend, kinds, data):
    heads, a, b, A_log, dt_bias = data.draw(kinds, label="kind")
    random, shape = draw_random(data), (*data.draw(leading_axes, label="rows"), heads)
    inputs = {"a": random(a, *shape), "b": random(b, *shape)}
    inputs |= {"A_log": random(A_log, heads), "dt_bias": random(dt_bias, heads)}
    assert_right(data, partial(gated_delta_gates, backend=portable_backend), reference.gated_delta_gates, inputs)
