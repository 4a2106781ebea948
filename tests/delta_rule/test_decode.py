"""Single-token decode: in place, with pools, padding and the caller's buffer."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from cases import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    FP64,
    PER_TOKEN,
    TOLERANCE,
    Case,
    assert_right,
    assert_same_bits,
    decode_inputs,
    to,
    zeros,
)
from deltaflux import Slots, chunk_gated_delta_rule, decode_gated_delta_rule, recurrent_gated_delta_rule, reference
from deltaflux.bench.accuracy import relative_error
from deltaflux.ops.delta_rule.problem import PLAIN_FIELDS, Problem
from deltaflux.runtime.dispatch import why_unusable

STEP = Case(tokens=1, batch=3, key_heads=2, heads=4, raw=True)
each_layout = pytest.mark.parametrize("state_v_first", [False, True], ids=["k-first", "v-first"])


@pytest.fixture(params=["torch", "cpu", "triton"])
def decode(request):
    if reason := why_unusable(request.param, DEVICE):
        pytest.skip(reason)
    return partial(decode_gated_delta_rule, backend=request.param)


def assert_decodes(decode, inputs):
    """Live rows follow the reference, padding gives zeros, and no other slot changes by a bit."""
    plain = to("cpu", inputs)
    before, slots = plain.pop("state").clone(), plain.pop("state_indices", None)
    plain.pop("out", None)
    slots = torch.arange(len(before)) if slots is None else slots.long()
    lengths = plain["cu_seqlens"].diff() if "cu_seqlens" in plain else torch.ones_like(slots)
    exact_o, exact_state = reference.gated_delta_rule(**plain, initial_state=before[slots], output_final_state=True)
    first = int(plain["cu_seqlens"][0]) if "cu_seqlens" in plain else 0
    exact_o.flatten(0, 1)[first + (slots < 0).repeat_interleave(lengths).nonzero()] = 0

    o = decode(**inputs)
    after, live = inputs["state"].cpu(), (slots >= 0) & (lengths > 0)
    assert (o.shape, o.dtype) == (inputs["v"].shape, inputs["v"].dtype)
    assert relative_error(o.cpu(), exact_o, 2) <= TOLERANCE[o.dtype]
    assert not o.cpu()[exact_o == 0].any()
    assert relative_error(after[slots[live]], exact_state[live], 1) <= TOLERANCE[after.dtype]
    untouched = ~torch.isin(torch.arange(len(before)), slots[live])
    assert_same_bits(after[untouched], before[untouched])
    return o


@each_layout
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("raw", [False, True], ids=["plain", "raw"])
def test_one_step(decode, raw, dtype, state_v_first):
    assert_decodes(decode, decode_inputs(replace(STEP, raw=raw, dtype=dtype, state_v_first=state_v_first)))


@each_layout
@pytest.mark.parametrize(("keys", "values"), [(5, 7), (96, 192), (100, 100), (128, 128), (256, 512)])
def test_head_sizes(decode, keys, values, state_v_first):
    case = Case(tokens=1, heads=1, keys=keys, values=values, raw=True, state_v_first=state_v_first)
    assert_decodes(decode, decode_inputs(case, slots=[1], pool_size=3))


@pytest.mark.parametrize(("keys", "values"), [(24, 100), (128, 128), (256, 100)])
def test_a_batch_that_fills_the_gpu(decode, keys, values):
    batch = 80 if DEVICE.type == "cuda" else 1
    assert_decodes(decode, decode_inputs(replace(STEP, batch=batch, heads=32, keys=keys, values=values)))


def test_float64_and_other_options():
    inputs = decode_inputs(replace(STEP, dtype=FP64)) | {"scale": 0.3, "allow_neg_eigval": True, "dt_bias": None}
    assert_decodes(decode_gated_delta_rule, inputs)


POOLS = {
    "dense": lambda pool: pool,
    "padded-slots": lambda pool: torch.nn.functional.pad(pool.flatten(1), (0, 64))[:, :-64].view(pool.shape),
    "unaligned-slots": lambda pool: torch.nn.functional.pad(pool.flatten(1), (1, 2))[:, 1:-2].view(pool.shape),
    "one-layer-of-several": lambda pool: torch.stack([pool, pool], 1)[:, 1],
    "transposed": lambda pool: pool.mT.contiguous().mT,
    "bfloat16": lambda pool: pool.bfloat16(),
    "float16": lambda pool: pool.half(),
}


@each_layout
@pytest.mark.parametrize("pool", POOLS)
def test_pools(decode, pool, state_v_first):
    inputs = decode_inputs(replace(STEP, state_v_first=state_v_first), slots=[4, 0, 2], pool_size=5)
    table = torch.stack([inputs["state_indices"]] * 3, 1).int()
    for _ in range(2):
        assert_decodes(decode, inputs | {"state": POOLS[pool](inputs["state"].clone()), "state_indices": table[:, 1]})


@pytest.mark.parametrize("slots", [[0, 3, -1, -1], [-1, 2, -4, 0], [-1, -1, -1, -1]], ids=str)
def test_padding_rows_touch_nothing_and_give_zeros(decode, slots):
    inputs = decode_inputs(replace(STEP, batch=4), slots, pool_size=5)
    for name in PER_TOKEN:
        inputs[name][inputs["state_indices"] < 0] = torch.nan
    assert_decodes(decode, inputs)


@pytest.mark.parametrize("slots", [None, [3, 1, -1, 0]], ids=str)
def test_packed_tokens_with_an_empty_sequence_and_spare_rows(decode, slots):
    inputs = decode_inputs(replace(STEP, batch=1, tokens=6, offsets=(1, 2, 2, 3, 4)), slots, pool_size=5)
    out = torch.full_like(inputs["v"], torch.nan).mT.contiguous().mT
    assert_decodes(decode, inputs | {"out": out})


@each_layout
def test_routes(decode, state_v_first):
    """Two share a prefix, one is fresh, one is padding, one is empty but moves, and one leaves no state."""
    case = replace(STEP, batch=1, tokens=5, offsets=(0, 1, 2, 3, 4, 4, 5), state_v_first=state_v_first)
    inputs = decode_inputs(case, [1, 1, 2, 0, 1, 3], pool_size=7)
    pool, read = inputs.pop("state"), inputs.pop("state_indices")
    pool[2], fresh = torch.nan, read == 2
    start = {"initial_state": pool[read].nan_to_num(), "output_final_state": True}
    exact_o, exact_state = reference.gated_delta_rule(**inputs, **start)
    exact_o[:, 3], before = 0, pool.clone()
    slots = Slots(read, torch.tensor([4, 5, 2, 0, 6, 0], device=DEVICE), fresh, padding=0)
    assert relative_error(decode(**inputs, state=pool, state_indices=slots), exact_o, 2) <= TOLERANCE[BF16]
    assert relative_error(pool[[4, 5, 2, 6]], exact_state[[0, 1, 2, 4]], 0) <= TOLERANCE[FP32]
    assert_same_bits(pool[[0, 1, 3]], before[[0, 1, 3]])


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_slices_of_a_packed_projection_and_the_callers_buffer(decode, offset):
    inputs = decode_inputs(STEP)
    parts = [inputs[name].flatten(2).bfloat16() for name in PER_TOKEN]
    projection = torch.nn.functional.pad(torch.cat(parts, -1), (offset, 0))[..., offset:]
    for name, part in zip(PER_TOKEN, projection.split([x.shape[-1] for x in parts], -1), strict=True):
        inputs[name] = part.view(inputs[name].shape)
    for _ in range(2):
        buffer = torch.full((*inputs["v"].shape, 2), 7, dtype=BF16, device=DEVICE)
        out = buffer[..., 0]
        assert assert_decodes(decode, inputs | {"out": out}) is out
        assert (buffer[..., 1] == 7).all()


@pytest.mark.parametrize("case", [replace(STEP, batch=0), replace(STEP, tokens=0)], ids=["no-rows", "no-tokens"])
def test_nothing_to_do(decode, case):
    inputs = decode_inputs(case)
    assert decode(**inputs).shape == inputs["v"].shape
    assert_same_bits(inputs, decode_inputs(case))


def test_alternating_dtypes_keep_earlier_outputs(decode):
    outputs = [assert_decodes(decode, decode_inputs(replace(STEP, dtype=dtype))) for dtype in (BF16, FP16) * 2]
    assert len({o.data_ptr() for o in outputs}) == 4
    assert_same_bits(outputs[:2], outputs[2:])


@each_layout
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_prefill_then_recurrent_then_decode_equals_one_call(decode, dtype, state_v_first):
    inputs = Case(tokens=120, batch=2, dtype=dtype, raw=True, state_v_first=state_v_first).inputs()

    def part(start, end, state):
        return inputs | {name: inputs[name][:, start:end] for name in PER_TOKEN} | {"initial_state": state}

    first, state = chunk_gated_delta_rule(**part(0, 100, inputs["initial_state"]))
    second, state = recurrent_gated_delta_rule(**part(100, 116, state))
    outputs = [first, second]
    for token in range(116, 120):
        step = part(token, token + 1, None)
        del step["initial_state"], step["output_final_state"]
        outputs.append(decode(**step, state=state))
    assert_right((torch.cat(outputs, 1), state), inputs)


def test_slow_decay_is_not_rounded_away(decode):
    steps = 4096 if DEVICE.type == "cuda" or decode.keywords["backend"] != "triton" else 512
    inputs = decode_inputs(Case(tokens=1, heads=1, keys=4, values=4))
    inputs["state"].fill_(1), inputs["beta"].zero_(), inputs["g"].fill_(-0.001)
    for _ in range(steps):
        decode(**inputs)
    exact = (steps * inputs["g"].double()).exp()  # 0.0166 after 4,096 steps
    assert ((inputs["state"] - exact).abs() <= 1e-5 * exact).all()


@pytest.mark.parametrize("with_out", [False, True])
def test_compiled_equals_eager(decode, compile_fully, with_out):
    results = []
    for function in (decode, compile_fully(decode)):
        inputs = decode_inputs(STEP, slots=[4, -1, 2], pool_size=5)
        inputs |= {"out": torch.empty_like(inputs["v"])} if with_out else {}
        results.append((function(**inputs), inputs))
    assert_same_bits(*results)


def test_opcheck():
    inputs = decode_inputs(STEP, slots=[4, -1, 2], pool_size=5)
    problem = Problem(initial_state=inputs.pop("state"), out=torch.zeros_like(inputs["v"]), form="decode", **inputs)
    report = torch.library.opcheck(torch.ops.deltaflux.decode_gated_delta_rule.default, problem[:PLAIN_FIELDS])
    assert set(report.values()) == {"SUCCESS"}


def test_autograd_learns_that_the_state_changed(decode):
    inputs = decode_inputs(STEP)
    loss = (torch.ones((), device=DEVICE, requires_grad=True) * inputs["state"]).sum()
    decode(**inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_and_parameters(decode):
    with torch.inference_mode():
        inputs = decode_inputs(STEP)
    inputs["A_log"] = torch.nn.Parameter(inputs["A_log"].clone())
    with torch.inference_mode():
        assert_decodes(decode, inputs)


SMALL = replace(STEP, keys=8, values=16)


BAD = [
    ({"q": zeros(3, 1, 3, 8), "k": zeros(3, 1, 3, 8)}, ValueError, "multiple of the 3 heads of q and k, got 4"),
    ({"g": zeros(3, 1, 3)}, ValueError, "g must have shape [B, T, HV] = [3, 1, 4], got [3, 1, 3]"),
    ({"state_v_first": True}, ValueError, "state must have shape [N, HV, V, K] = [3, 4, 16, 8], got [3, 4, 8, 16]"),
    ({"state": zeros(5, 4, 8, 16)}, ValueError, "state must have shape [N, HV, K, V] = [3, 4, 8, 16]"),
    ({"state": None}, TypeError, "state must be a tensor, got NoneType"),
    ({"state": zeros(1, 4, 8, 16).expand(3, -1, -1, -1)}, ValueError, "state is written in place"),
    ({"state_indices": zeros(2, dtype=torch.int32)}, ValueError, "state_indices must have shape [N] = [3], got [2]"),
    ({"state_indices": zeros(3)}, TypeError, "state_indices must have dtype torch.int32 or torch.int64"),
    ({"out": zeros(3, 1, 4, 16, dtype=FP32)}, TypeError, "out must have dtype torch.bfloat16, got torch.float32"),
    ({"out": zeros(3, 4, 16)}, ValueError, "out must have shape [B, T, HV, V]"),
    ({"A_log": zeros(4).requires_grad_()}, ValueError, "decode has no gradients"),
    (decode_inputs(replace(SMALL, tokens=2)), ValueError, "one token for each sequence, got T = 2"),
    ({"backend": "hopper"}, ValueError, "backend='hopper' cannot run this call"),
    ({"chunk_size": 0}, TypeError, "chunk_size"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=map(str, range(len(BAD))))
def test_bad_argument_leaves_the_state_alone(change, error, message):
    inputs = decode_inputs(SMALL) | change
    before = None if inputs["state"] is None else inputs["state"].clone()
    with pytest.raises(error, match=re.escape(message)):
        decode_gated_delta_rule(**inputs)
    assert_same_bits(inputs["state"], before)


@pytest.mark.parametrize(
    ("case", "slots", "message"),
    [
        (SMALL, [0, 5, 1], "less than the number of slots, 5"),
        (SMALL, [2, -1, 2], "must not repeat a slot"),
        (replace(SMALL, batch=1, tokens=3, offsets=(0, 1, 1, 3)), [0, 1, 2], "one token for each sequence"),
    ],
)
@pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
def test_bad_index_values_on_the_cpu(backend, case, slots, message):
    if reason := why_unusable(backend, torch.device("cpu")):
        pytest.skip(reason)
    inputs, copies = (decode_inputs(case, slots, pool_size=5, device="cpu") for _ in range(2))
    with pytest.raises(ValueError, match=message):
        decode_gated_delta_rule(**inputs, backend=backend)
    assert_same_bits(inputs, copies)
