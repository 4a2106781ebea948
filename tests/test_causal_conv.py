"""`causal_conv1d` and `causal_conv1d_update` against float64."""

import re
from functools import partial

import pytest
import torch
from torch.nn.functional import pad

from cases import BF16, DEVICE, FP16, FP32, FP64, assert_same_bits
from deltaflux import causal_conv1d, causal_conv1d_update
from deltaflux.ops.causal_conv.problem import Problem, Update
from deltaflux.ops.causal_conv.reference import causal_conv1d as definition
from pointwise import assert_rounded, backend, exact, poison, with_gradients  # noqa: F401

RAGGED = (2, 2, 3, 5, 5, 75, 78)  # Of 80 tokens: some in no sequence, and sequences that are empty or shorter than W.
LAYOUTS = {
    "slice": lambda x: pad(x, (8, 16))[..., 8:-16],
    "unaligned": lambda x: pad(x, (1, 2))[..., 1:-2],
    "transposed": lambda x: x.transpose(1, -1).contiguous().transpose(1, -1),
    "interleaved": lambda x: torch.stack([x, x], -1)[..., 0],
}


@pytest.fixture
def conv(backend, monkeypatch):  # noqa: F811
    poison(monkeypatch, Problem)
    return partial(causal_conv1d, backend=backend)


@pytest.fixture
def update(backend):  # noqa: F811
    return partial(causal_conv1d_update, backend=backend)


def make(batch=1, tokens=11, channels=24, width=4, history=4, offsets=None, dtype=BF16, seed=0, **changes):
    random = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    sequences = batch if offsets is None else len(offsets) - 1
    inputs = {
        "x": random(batch, tokens, channels).to(DEVICE, dtype),
        "weight": random(channels, width).to(DEVICE),
        "bias": random(channels).to(DEVICE),
        "initial_state": None if history is None else random(sequences, channels, history).to(DEVICE, dtype),
        "cu_seqlens": None if offsets is None else torch.tensor(offsets, device=DEVICE),
    }
    return inputs | {"activation": "silu", "output_final_state": True} | changes


def compare(function, inputs):
    assert_rounded(with_gradients(function, inputs), with_gradients(definition, exact(inputs)))


CASES = {
    "dense": {"batch": 2, "tokens": 70},
    "ragged": {"tokens": 80, "offsets": RAGGED},
    "ragged-plain": {"tokens": 80, "offsets": RAGGED, "history": None, "bias": None, "activation": None},
    "late-start": {"tokens": 100, "offsets": (90, 91, 100)},
    "no-states": {"history": None, "output_final_state": False, "activation": "swish", "dtype": FP16},
    "one-token": {"batch": 3, "tokens": 1, "history": 3, "dtype": FP32},
    "long-history": {"offsets": (0, 0, 2, 11), "history": 7, "width": 3, "channels": 5},
    "width-1": {"width": 1, "history": 0},
    "width-2": {"width": 2, "history": 1, "channels": 600},
    "width-8": {"width": 8, "history": 7, "tokens": 13},
    "no-tokens": {"tokens": 0},
    "no-batch": {"batch": 0},
    "no-sequences": {"offsets": (3,)},
}
LARGE = {"tokens": 3000, "channels": 2056, "offsets": (0, 1, 1290, 1290, 1307, 2990)}


@pytest.mark.parametrize("case", [*CASES.values(), pytest.param(LARGE, marks=pytest.mark.gpu)], ids=[*CASES, "large"])
def test_results_and_gradients(conv, case):
    compare(conv, make(**case))


@pytest.mark.parametrize("relayout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_change_nothing(conv, relayout):
    def strided(x, weight, initial_state, **others):
        y, final = conv(relayout(x), relayout(weight), initial_state=relayout(initial_state), **others)
        y.register_hook(relayout)
        return y, final

    compare(strided, make(tokens=40, offsets=(1, 3, 40)))


def test_a_repeated_call_reads_its_own_inputs(conv):
    for seed in range(2):
        compare(conv, make(seed=seed, offsets=(0, 4 + seed, 11)))
    assert_same_bits(with_gradients(conv, make()), with_gradients(conv, make()))


def test_only_one_result_has_a_gradient(conv):
    for chosen in (0, 1):
        inputs = make(tokens=2)
        actual = with_gradients(lambda **x: conv(**x)[chosen], inputs)  # noqa: B023
        assert_rounded(actual, with_gradients(lambda **x: definition(**x)[chosen], exact(inputs)))  # noqa: B023


def test_a_state_keeps_its_dtype(conv):
    inputs = make(tokens=2, initial_state=make(dtype=FP32)["initial_state"])
    y, final = conv(**inputs)
    assert (y.dtype, final.dtype) == (BF16, FP32)
    assert torch.equal(final, torch.cat([inputs["initial_state"][..., 2:], inputs["x"].mT], 2))


def test_nan_stays_in_its_sequence(conv):
    inputs = make(tokens=20, offsets=(1, 6, 13, 19))
    clean = with_gradients(conv, inputs)
    inputs["x"][:, :6] = inputs["x"][:, 13:] = inputs["initial_state"][::2] = torch.nan
    second = [(y[:, 6:13], dx[:, 6:13], s[1], ds[1]) for y, s, dx, _, _, ds in (clean, with_gradients(conv, inputs))]
    assert_same_bits(*second)


def test_tokens_in_no_sequence_reach_no_gradient(conv):
    inputs = make(offsets=(2, 9))
    inputs["x"][:, :2] = inputs["x"][:, 9:] = torch.nan
    compare(conv, inputs)


def test_compiled(compile_fully):
    compiled = compile_fully(causal_conv1d, dynamic=True)
    for tokens in (9, 12):
        compare(compiled, make(tokens=tokens, offsets=(0, 2, 9)))


@pytest.mark.parametrize("backend", [None, "torch"])
def test_opcheck(backend):  # noqa: F811
    x, weight, bias, state, offsets = list(make(tokens=5, offsets=(0, 2, 5), dtype=FP32).values())[:5]
    leaves = [tensor.clone().requires_grad_() for tensor in (x, weight, bias, state)]
    torch.library.opcheck(torch.ops.deltaflux.causal_conv1d.default, (*leaves, offsets, "silu", True, backend))
    update = Update(x, weight, bias, state[:1], out=torch.zeros_like(x), backend=backend)
    torch.library.opcheck(torch.ops.deltaflux.pooled_causal_conv1d_update.default, tuple(update))


def test_float64_and_wide_filters_go_through_torch():
    compare(causal_conv1d, make(offsets=(1, 4, 10), dtype=FP64))
    compare(causal_conv1d, make(width=9, history=8))


def step(update, inputs, state, **options):
    return update(inputs["x"], state, inputs["weight"], inputs["bias"], activation=inputs["activation"], **options)


@pytest.mark.parametrize(("width", "history"), [(4, 4), (4, 3), (2, 6)])
def test_updates_continue_a_prefill(conv, update, width, history):
    inputs = make(batch=2, tokens=19, width=width, history=history)
    first, state = conv(**inputs | {"x": inputs["x"][:, :2]})
    pieces = [inputs["x"][:, index] for index in (2, 3, slice(4, 6), slice(6, 6), slice(6, 19))]
    rest = [step(update, inputs | {"x": x}, state) for x in pieces]
    assert [y.shape for y in rest] == [x.shape for x in pieces]
    assert_rounded((torch.cat([first, rest[0][:, None], rest[1][:, None], *rest[2:]], 1), state), definition(**inputs))


@pytest.mark.parametrize("relayout", LAYOUTS.values(), ids=LAYOUTS)
def test_update_in_a_pool(update, relayout):
    inputs, pool = make(batch=3, tokens=2, history=3), relayout(make(batch=5, history=3, seed=1)["initial_state"])
    for slots in ([4, -1, 0], [-1, 2, 4], [-1, -1, -1]):
        indices = torch.tensor(slots, device=DEVICE).repeat_interleave(2)[::2]
        live, expected = indices >= 0, pool.double()
        y, final = definition(**inputs | {"initial_state": pool[indices]})
        expected[indices[live]] = final[live]
        actual = step(update, inputs | {"x": relayout(inputs["x"])}, pool, state_indices=indices)
        assert_rounded([actual], [y * live[:, None, None]])
        assert torch.equal(pool.double(), expected)


def test_compiled_update(update, compile_fully):
    inputs = make(batch=2, tokens=1)
    state = inputs["initial_state"].clone()
    assert_rounded((step(compile_fully(update), inputs, state), state), definition(**inputs))


def test_autograd_sees_an_update(update):
    inputs = make(tokens=1)
    product = inputs["initial_state"] * torch.ones(4, device=DEVICE, requires_grad=True)
    step(update, inputs, inputs["initial_state"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU fails an assertion")
def test_bad_indices(conv, update):
    conv(**make(offsets=(0, 5, 11)))
    for offsets in ((0, 7, 5), (0, 5, 12), (-1, 5, 11)):
        with pytest.raises(ValueError, match="cu_seqlens must not decrease"):
            conv(**make(offsets=offsets))
    inputs = make(batch=2, tokens=1)
    step(update, inputs, inputs["initial_state"], state_indices=torch.tensor([1, 0]))
    before = inputs["initial_state"].clone()
    for slots, message in (([0, 2], "less than the number of slots"), ([1, 1], "must not repeat")):
        with pytest.raises(ValueError, match=message):
            step(update, inputs, inputs["initial_state"], state_indices=torch.tensor(slots))
    assert torch.equal(inputs["initial_state"], before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": make()["x"][0]}, ValueError, "x must have shape [B, T, D], got [11, 24]"),
        ({"weight": make()["weight"][:, None]}, ValueError, "weight must have shape [D, W], got [24, 1, 4]"),
        ({"weight": make(channels=8)["weight"]}, ValueError, "weight must have shape [D, W] = [24, 4], got [8, 4]"),
        ({"bias": 1.0}, TypeError, "bias must be a tensor, got float"),
        ({"activation": "relu"}, ValueError, "activation must be None, 'silu' or 'swish', got 'relu'"),
        ({"history": 2}, ValueError, "initial_state must have shape [N, D, L] with L >= W - 1 = 3, got [1, 24, 2]"),
        ({"batch": 2, "offsets": (0, 11)}, ValueError, "packed into B = 1, got B = 2"),
    ],
)
def test_bad_argument(change, error, message):
    with pytest.raises(error, match=re.escape(message)):
        causal_conv1d(**make(**change))


def test_bad_update():
    inputs = make(batch=2, tokens=1)
    with pytest.raises(ValueError, match="cannot be broadcast"):
        step(causal_conv1d_update, inputs, inputs["initial_state"][:1].expand(2, -1, -1))
    with pytest.raises(ValueError, match=re.escape("state must have shape [N, D, L] = [2, 24, 4], got [1, 24, 4]")):
        step(causal_conv1d_update, inputs, inputs["initial_state"][:1])
    inputs["weight"].requires_grad_()
    with pytest.raises(ValueError, match="the update has no gradients"):
        step(causal_conv1d_update, inputs, inputs["initial_state"])
