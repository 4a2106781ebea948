from dataclasses import replace
from functools import partial

import pytest
import torch
from pool_cases import BACKENDS, alone, assert_prefills, flags, index, paged, pooled, require, spans

from cases import BF16, DEVICE, FP16, FP32, FP64, PER_TOKEN, TOLERANCE, Case, assert_same_bits
from deltaflux import (
    Checkpoints,
    DecodeCache,
    Slots,
    chunk_gated_delta_rule,
    decode_gated_delta_rule,
    prefill_gated_delta_rule,
)
from deltaflux.bench.accuracy import result_error

pytestmark = pytest.mark.usefixtures("_compile_only_what_runs")

PACKED = Case(tokens=100, offsets=(2, 3, 68, 68, 90), raw=True, state_v_first=True)
DENSE = Case(tokens=20, batch=4)
LONG = Case(tokens=340, offsets=(0, 200, 212, 340))
SMALL = Case(tokens=140, offsets=(0, 130, 140), keys=32, values=8)


@pytest.fixture(params=BACKENDS)
def prefill(request):
    require(request.param)
    return partial(prefill_gated_delta_rule, backend=request.param)


@pytest.mark.parametrize(("case", "dtype"), [(PACKED, FP32), (PACKED, BF16), (DENSE, FP16)])
def test_slots_of_a_paged_pool(prefill, case, dtype):
    inputs, pages = pooled(case, dtype=dtype)
    assert_prefills(prefill, inputs | {"state_indices": index([4, 0, 5, 2])}, pages)


def test_states_without_slots(prefill):
    assert_prefills(prefill, *pooled(DENSE, slots=4))


@pytest.mark.parametrize("dtype", [FP32, FP64], ids=str)
def test_odd_sizes(prefill, dtype):
    if prefill.keywords["backend"] not in (("torch",) if dtype == FP64 else ("torch", "cpu", "triton")):
        pytest.skip("outside the back end's limits")
    inputs, pages = pooled(replace(PACKED, heads=1, keys=5, values=7, dtype=dtype), dtype=dtype)
    assert_prefills(prefill, inputs | {"state_indices": index([1, 3, 0, 2], torch.int64)}, pages)


@pytest.mark.parametrize("case", [replace(PACKED, offsets=(0, 1, 30, 30, 100)), DENSE, Case(tokens=2, batch=4)])
@pytest.mark.parametrize(("slots", "padding"), [([0, 3, -1, -1], -1), ([0, 3, 0, -1], 0)])
def test_padding_touches_no_slot_and_gives_zeros(prefill, case, slots, padding):
    inputs, pages = pooled(case)
    for span, slot in zip(spans(inputs), slots, strict=True):
        for name in PER_TOKEN if slot <= padding else ():
            inputs[name][span] = torch.nan
    out = torch.full_like(inputs["v"], torch.nan)
    assert_prefills(prefill, inputs | {"state_indices": Slots(index(slots), padding=padding), "out": out}, pages)


@pytest.mark.parametrize("case", [PACKED, Case(tokens=3, offsets=(0, 1, 2, 2, 3))])
def test_fresh_sequences_ignore_what_their_slots_hold(prefill, case):
    inputs, pages = pooled(case)
    inputs["state"][:3] = torch.nan
    assert_prefills(prefill, inputs | {"state_indices": Slots(index([2, 0, 1, 4]), fresh=flags(1, 1, 1, 0))}, pages)


@pytest.mark.parametrize("case", [PACKED, Case(tokens=3, offsets=(0, 1, 2, 2, 3))])
def test_reading_one_slot_and_writing_another(prefill, case):
    """Three share a prefix, of which one writes nothing and one is empty. The last has nothing to read."""
    inputs, pages = pooled(case)
    assert_prefills(prefill, inputs | {"state_indices": Slots(index([1, 1, 1, -1]), index([-1, 0, 5, 3]))}, pages)


@pytest.mark.parametrize("offsets", [(0, 0, 0), (0,)])
def test_no_tokens(prefill, offsets):
    inputs, pages = pooled(Case(tokens=0, offsets=offsets))
    count = len(offsets) - 1
    slots = Slots(index([1, 2][:count]), index([3, 2][:count]), flags(0, 1)[:count])
    assert_prefills(prefill, inputs | {"state_indices": slots}, pages)


@pytest.mark.parametrize("kind", ["strided", "unaligned", "over v", "within v"])
def test_any_output_buffer(prefill, kind):
    inputs, _ = pooled(DENSE, slots=4)
    v, state = inputs["v"], inputs["state"].clone()
    expected = prefill(**inputs | {"state": state})
    buffer = v.new_empty(2 * v.numel())
    if kind.endswith(" v"):
        inputs["v"] = buffer[: v.numel()].view(v.shape).copy_(v)
    start = {"unaligned": 1, "over v": 0, "within v": v[0].numel()}.get(kind)
    out = (buffer[::2] if kind == "strided" else buffer[start:][: v.numel()]).view(v.shape)
    assert prefill(**inputs, out=out) is out
    assert_same_bits((out, inputs["state"]), (expected, state))


@pytest.mark.parametrize("place", ["rows in order", "chosen rows", "the pool"])
def test_checkpoints(prefill, place):
    inputs, pages = pooled(replace(LONG, state_v_first=place == "chosen rows"), slots=8)
    states = inputs["state"] if place == "the pool" else paged(8, inputs["state"].shape[1:])[1]
    kept = Checkpoints(states, index([192, 0, 128]))
    if place != "rows in order":
        tokens, rows = [[64, 128, 192], [64, 0, 0], [64, 128, 0]], [[7, -1, 0], [3, 3, 3], [2, 5, 99]]
        kept = Checkpoints(states, index(tokens), index(rows))
    slots = index([1, 6 if place == "rows in order" else -1, 4])
    assert_prefills(prefill, inputs | {"state_indices": slots, "checkpoints": kept}, pages)


def test_a_checkpoint_is_the_state_of_a_shorter_call_and_resumes(prefill):
    inputs, _ = pooled(Case(tokens=200), slots=3)
    options = {"backend": prefill.keywords["backend"], "batch_invariant": True}
    pool, head = inputs["state"], alone(inputs, spans(inputs)[0], inputs["state"][0].clone(), 192)
    o = prefill(**inputs, state_indices=index([0]), checkpoints=Checkpoints(pool, index([192]), index([2])), **options)
    assert_same_bits(pool[2:], chunk_gated_delta_rule(**head, **options)[1])
    tail = inputs | {name: inputs[name][:, 192:] for name in PER_TOKEN}
    assert_same_bits(prefill(**tail, state_indices=Slots(index([2]), index([1])), **options), o[:, 192:])
    assert_same_bits(pool[1], pool[0])


def small_call():
    inputs, pages = pooled(SMALL)
    slots = Slots(index([1, 2]), index([3, 2]), flags(0, 1), padding=0)
    kept = Checkpoints(torch.zeros_like(inputs["state"]), *(index(x).contiguous() for x in ([128, 0], [4, 0])))
    return inputs | {"state_indices": slots, "checkpoints": kept}, pages


def test_a_repeated_call_reads_its_indices_again(prefill):
    inputs, pages = small_call()
    assert_prefills(prefill, inputs, pages)
    inputs["state_indices"].read[0], inputs["checkpoints"].tokens[0], inputs["cu_seqlens"][1] = 5, 64, 70
    assert_prefills(prefill, inputs, pages)


@pytest.mark.parametrize("in_pool", [False, True])
def test_compiled(compile_fully, in_pool):
    inputs, pages = small_call()
    if in_pool:
        inputs["checkpoints"] = inputs["checkpoints"]._replace(states=inputs["state"])
        inputs["out"] = torch.empty_like(inputs["v"])
    assert_prefills(compile_fully(prefill_gated_delta_rule), inputs, pages)


def test_a_cache_leaves_no_update_pending_in_the_slots_of_a_prefill(prefill):
    """Slot 1 is read, 2 is fresh, 3 is written and 4 takes a checkpoint."""
    backend = prefill.keywords["backend"].replace("hopper", "triton")
    inputs, _ = small_call()
    pool, step = inputs["state"], Case(tokens=1, batch=4, keys=32, values=8).inputs()
    plain, cache = pool.clone(), DecodeCache(pool, 1, BF16)
    for state in (plain, cache):
        rows, slots = [step[name] for name in PER_TOKEN], index([1, 2, 3, 4])
        decode_gated_delta_rule(*rows, state, state_indices=slots, backend=backend)
    expected, o = (prefill(**changed(inputs, "checkpoints", states=x) | {"state": x}) for x in (plain, cache))
    assert result_error((o, cache.flush(backend=backend)), (expected.double(), plain.double())) <= TOLERANCE[BF16]
    with pytest.raises(ValueError, match="made with state_v_first=False"):
        prefill(**inputs | {"state": cache, "state_v_first": True})


def test_autograd_learns_that_the_checkpoints_changed():
    inputs, _ = small_call()
    loss = (torch.ones((), device=DEVICE, requires_grad=True) * inputs["checkpoints"].states).sum()
    prefill_gated_delta_rule(**inputs)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def changed(inputs, name, **fields):
    made = {field: index(x) if isinstance(x, list) else x for field, x in fields.items()}
    return inputs | {name: inputs[name]._replace(**made)}


@pytest.mark.parametrize(
    ("name", "fields", "error", "message"),
    [
        ("state_indices", {"read": None}, TypeError, "state_indices.read must be a tensor"),
        ("state_indices", {"write": [1]}, ValueError, r"state_indices.write must have shape \[N\] = \[2\], got \[1\]"),
        ("state_indices", {"fresh": [0, 1]}, TypeError, "state_indices.fresh must have dtype torch.bool"),
        ("state_indices", {"padding": -2}, ValueError, "padding must be at least -1, got -2"),
        ("state_indices", {"padding": None}, TypeError, "padding must be an integer, got NoneType"),
        ("checkpoints", {"tokens": None}, TypeError, "must be tensors"),
        ("checkpoints", {"tokens": [64], "slots": None}, ValueError, "checkpoints.tokens must have shape"),
        ("checkpoints", {"slots": [[1], [2]]}, ValueError, "checkpoints.slots must have shape"),
        ("checkpoints", {"tokens": [[0] * 4] * 2, "slots": None}, ValueError, "a row for each of 8 tokens, got 6"),
        ("checkpoints", {"states": torch.zeros(6, 2, 32, 8, dtype=BF16)}, TypeError, "must have dtype torch.float32"),
        ("checkpoints", {"states": torch.zeros(6, 2, 8, 32, device=DEVICE)}, ValueError, r"shape \[rows, HV, K, V\]"),
    ],
)
def test_bad_arguments(name, fields, error, message):
    with pytest.raises(error, match=message):
        prefill_gated_delta_rule(**changed(small_call()[0], name, **fields))


def test_gradients_are_refused():
    inputs, _ = small_call()
    inputs["v"].requires_grad_()
    with pytest.raises(ValueError, match="prefill has no gradients"):
        prefill_gated_delta_rule(**inputs)


def test_a_slot_that_is_not_contiguous(prefill):
    inputs, pages = pooled(replace(SMALL, state_v_first=True), slots=2)
    inputs |= {"state": inputs["state"].mT, "state_v_first": False}
    if prefill.keywords["backend"] in ("torch", "cpu"):
        return assert_prefills(prefill, inputs, pages)
    with pytest.raises(ValueError, match="each slot of state must be contiguous"):
        prefill(**inputs)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU fails an assertion")
@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("state_indices", {"read": [6, 2]}, "less than the number of slots, 6"),
        ("state_indices", {"write": [3, 6]}, "less than the number of slots, 6"),
        ("state_indices", {"write": [2, 2]}, "must not repeat a slot"),
        ("state_indices", {"read": [2, 2]}, "must not repeat a slot"),
        *(("checkpoints", {"tokens": x}, "rising multiples of 64") for x in ([100, 0], [192, 0], [-64, 0], [64, 64])),
        ("checkpoints", {"tokens": [[128, 64], [0, 0]], "slots": None}, "rising multiples of 64"),
        ("checkpoints", {"tokens": [[0, 64], [0, 0]], "slots": None}, "rising multiples of 64"),
        ("checkpoints", {"slots": [6, 0]}, "less than the number of rows, 6"),
        ("checkpoints", {"tokens": [[64, 128], [0, 0]], "slots": [[1, 1], [2, 3]]}, "must not repeat a row"),
        ("checkpoints", {"states": "pool", "slots": [2, 0]}, "a slot in use"),
    ],
)
def test_bad_values_change_nothing(prefill, name, fields, message):
    inputs, pages = small_call()
    before, fields = pages.clone(), fields | ({"states": inputs["state"]} if "states" in fields else {})
    with pytest.raises(ValueError, match=message):
        prefill(**changed(inputs, name, **fields))
    assert_same_bits(pages, before)
    assert not inputs["checkpoints"].states.any()
