"""The sharded rule and convolution against the same call in one process."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest
import torch
from ranks import as_one_process, on_ranks, own_tokens, with_ranks
from torch.distributed.device_mesh import DeviceMesh

import deltaflux
from cases import BF16, DEVICE, FP16, FP32, FP64, PER_TOKEN, TOLERANCE, Case, assert_same_bits
from deltaflux import distributed
from deltaflux.bench.accuracy import GRADIENT_TOLERANCE, result_error, worst_error
from deltaflux.distributed import pieces
from deltaflux.distributed.shard import Shard
from differentiation import assert_right_gradients, exact_gradients, gradients

# The tokens of each rank, and the offsets of packed sequences or None for a dense batch.
LAYOUTS = {
    "one-rank": ((30,), (0, 9, 30)),
    "2-dense": ((70, 45), None),
    "2-packed": ((33, 80), (0, 20, 20, 90, 113)),
    "2-empty-first": ((0, 40), (0, 0, 25, 40)),
    "2-short-last": ((40, 2), None),
    "3-dense-with-a-short-shard": ((37, 2, 30), None),
    "3-spanned": ((40, 70, 25), (0, 11, 130, 135)),
    "3-two-stretches": ((30, 60, 30), (0, 2, 55, 55, 60, 115, 120)),
    "3-empty-in-the-middle": ((20, 0, 31), (0, 5, 30, 51)),
    "3-ends-at-boundaries": ((20, 20, 20), (0, 20, 20, 40, 60, 60)),
    "3-dense-empty-last": ((1, 30, 0), None),
    "4-spanned-through-an-empty-shard": ((25, 66, 0, 18), (0, 7, 100, 109, 109)),
    "4-single-tokens": ((1, 1, 1, 20), None),
    "4-two-divided-and-spare-rows": ((20, 20, 20, 20), (3, 19, 41, 45, 62)),
    "4-dense-with-empty-shards": ((0, 9, 0, 9), None),
    "4-no-tokens": ((0, 0, 0, 0), (0, 0)),
}


def layouts(*names):
    rows = [pytest.param(len(LAYOUTS[name][0]), *LAYOUTS[name], id=name) for name in names or LAYOUTS]
    return lambda test: pytest.mark.parametrize(("group", "lengths", "offsets"), rows)(on_ranks(test))


def weak_writes(x):
    """Strong ones erase the state within a shard, which would hide a wrong M."""
    x["beta"] = x["beta"] - 2 if "A_log" in x else x["beta"] / 4


def rule_inputs(lengths, offsets, **options):
    batch = 2 if offsets is None else 1
    return Case(**{"tokens": sum(lengths), "batch": batch, "offsets": offsets, "edit": weak_writes} | options).inputs()


def sharded_rule(group, lengths, **options):
    return as_one_process(partial(distributed.chunk_gated_delta_rule, **options), group, lengths, PER_TOKEN)


def assert_right_rule(function, inputs):
    exact = deltaflux.chunk_gated_delta_rule(**inputs | {name: inputs[name].double() for name in "qkv"})
    o, final = function(**inputs)
    assert (o.dtype, final is None) == (inputs["v"].dtype, exact[1] is None)
    assert result_error((o, final), exact) <= TOLERANCE[o.dtype]
    assert_right_gradients(function, inputs, exact_gradients(inputs, deltaflux.chunk_gated_delta_rule))


@layouts()
def test_the_rule_in_float64(group, lengths, offsets):
    inputs = rule_inputs(lengths, offsets, dtype=FP64, raw=sum(lengths) > 0, keys=12, values=5)
    assert_right_rule(sharded_rule(group, lengths), inputs)


KERNEL_LAYOUTS = ("2-packed", "2-empty-first", "3-spanned", "4-spanned-through-an-empty-shard")


@layouts(*KERNEL_LAYOUTS)
def test_the_rule_on_kernels(group, lengths, offsets):
    dtype = BF16 if DEVICE.type == "cuda" else FP32
    inputs = rule_inputs(lengths, offsets, dtype=dtype, raw=True, values=64, state_v_first=True)
    assert_right_rule(sharded_rule(group, lengths), inputs)


@layouts("3-spanned", "3-dense-with-a-short-shard")
def test_the_rule_without_states(group, lengths, offsets):
    inputs = rule_inputs(lengths, offsets, dtype=FP64, keys=12, values=5)
    assert_right_rule(sharded_rule(group, lengths), inputs | {"initial_state": None, "output_final_state": False})


@layouts("3-two-stretches", "3-dense-with-a-short-shard", "3-spanned", "4-spanned-through-an-empty-shard")
def test_stretches_cut_into_pieces_as_on_a_gpu(group, lengths, offsets):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "_CHUNK", 4)
        patch.setattr(pieces, "count_pieces", lambda problem, tokens: 1 + tokens // 11)
        inputs = rule_inputs(lengths, offsets, dtype=FP64, keys=12, values=5)
        assert_right_rule(sharded_rule(group, lengths), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("group", "lengths", "offsets"),
    [(2, (9000, 5003), (0, 700, 14000, 14003)), (4, (4100, 8192, 3, 5000), (0, 17295))],
    ids=["2", "4"],
)
@on_ranks
def test_shards_long_enough_to_be_cut(group, lengths, offsets):
    def remember(x):
        x["beta"], x["A_log"] = x["beta"] - 5, x["A_log"] - 7

    inputs = rule_inputs(lengths, offsets, raw=True, values=64, state_v_first=True, edit=remember)
    assert_right_rule(sharded_rule(group, lengths), inputs)


@with_ranks(3)
def test_composing_ignores_autocast_and_keeps_nan_in_its_sequence(group):
    lengths, offsets = LAYOUTS["4-two-divided-and-spare-rows"][0][:3], (0, 25, 60)
    inputs, rule = rule_inputs(lengths, offsets, dtype=FP32), sharded_rule(group, lengths, backend="torch")
    o, final = rule(**inputs)
    inputs["v"][:, 3] = torch.nan
    with torch.autocast(DEVICE.type, BF16):
        poisoned = rule(**inputs)
    assert_same_bits((poisoned[0][:, 25:], poisoned[1][1]), (o[:, 25:], final[1]))
    assert poisoned[1][0].isnan().all()


@with_ranks(2)
def test_the_same_bits_from_a_mesh_offsets_on_the_host_and_a_compiled_call(group):
    lengths, offsets = LAYOUTS["2-packed"]
    inputs = rule_inputs(lengths, offsets, dtype=FP64, keys=12, values=5)
    upstream, _ = exact_gradients(inputs, deltaflux.chunk_gated_delta_rule)
    mesh = DeviceMesh.from_group(group, DEVICE.type)

    @torch.compile(backend="eager")
    def rule(group, cu_seqlens, **inputs):
        return distributed.chunk_gated_delta_rule(**inputs, cu_seqlens=cu_seqlens.cpu(), group=mesh)

    functions = (sharded_rule(group, lengths), as_one_process(rule, group, lengths, PER_TOKEN))
    assert_same_bits(*(gradients(function, inputs, upstream) for function in functions))


@with_ranks(3)
def test_one_collective_a_pass_whose_size_does_not_depend_on_the_tokens(group):
    for lengths in ((5, 5, 5), (90, 3, 40)):
        inputs, sizes, gather = rule_inputs(lengths, None, dtype=FP64, keys=12, values=5), [], Shard.gather
        own = {name: inputs[name][:, own_tokens(group, lengths)].requires_grad_() for name in PER_TOKEN}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Shard, "gather", lambda shard, x, s=sizes, f=gather: s.append(x.shape) or f(shard, x))
            patch.delattr(Shard, "sum_")
            distributed.chunk_gated_delta_rule(**own, group=group)[0].mul_(2).sum().backward()
        assert sizes == [(2, 2, 5 + 12, 12), (2, 2, 5, 12)]


def assert_right_convolution(group, lengths, offsets, dtype, width=4, history=5):
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    batch, sequences = (2, 2) if offsets is None else (1, len(offsets) - 1)
    shapes = {"x": (batch, sum(lengths), 24), "weight": (24, width), "bias": (24,)}
    shapes |= {} if history is None else {"initial_state": (sequences, 24, history)}
    inputs = {name: random(shape).to(DEVICE, dtype) for name, shape in shapes.items()}
    options = {"activation": "silu", "output_final_state": True}
    options["cu_seqlens"] = offsets and torch.tensor(offsets, device=DEVICE)
    upstream = [random(shapes["x"]).to(DEVICE), random(sequences, 24, history or width).to(DEVICE)]

    def run(function, dtype):
        leaves = {name: x.to(dtype, copy=True).requires_grad_() for name, x in inputs.items()}
        results = function(**leaves, **options)
        loss = sum((x * weights).sum() for x, weights in zip(results, upstream, strict=True))
        return *results, *torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)

    actual = run(as_one_process(distributed.causal_conv1d, group, lengths, ["x"]), dtype)
    assert worst_error(actual, run(deltaflux.causal_conv1d, FP64)) <= GRADIENT_TOLERANCE[dtype][0]


@layouts()
def test_the_convolution(group, lengths, offsets):
    assert_right_convolution(group, lengths, offsets, FP64)
    assert_right_convolution(group, lengths, offsets, FP32, history=None)


@with_ranks(4)
def test_random_layouts_of_a_few_tokens(group):
    random = Random(0)
    for _ in range(8):
        lengths = [random.choice((0, 1, 1, 2, 5)) for _ in range(4)]
        offsets = tuple(sorted(random.randint(0, sum(lengths)) for _ in range(random.randint(2, 5))))
        assert_right_convolution(group, lengths, offsets, FP64, width=random.choice((1, 2, 4)), history=3)
        assert_right_rule(sharded_rule(group, lengths), rule_inputs(lengths, offsets, dtype=FP64, keys=3, values=2))


def bad_calls():
    """The second rank's inputs, and part of the message that every rank must raise."""
    case = Case(tokens=10, offsets=(0, 4, 30), keys=8, values=8, dtype=FP64)
    inputs = case.inputs()
    yield inputs, replace(case, heads=3).inputs(), r"agree on v, got \[1, T, 2, 8\] .* rank 0 and \[1, T, 3, 8\] .* 1"
    yield inputs, replace(case, dtype=FP16).inputs(), "agree on q, .*float64 .*float16"
    yield inputs, replace(case, offsets=(0, 5, 30)).inputs(), r"\[ 0,  4, 30\]\) on rank 0 and .*\[ 0,  5, 30\]"
    yield inputs, replace(case, tokens=9).inputs(), "between 0 and T = 29"
    yield inputs, inputs | {"scale": 2.0}, "agree on scale, got None on rank 0 and 2.0 on rank 1"
    yield inputs, inputs | {"initial_state": None}, "agree on initial_state"
    yield inputs, inputs | {"g": inputs["g"].clone().requires_grad_()}, "agree on g, .* with gradients on rank 1"
    yield inputs, inputs | {"beta": inputs["beta"][:, 1:]}, r"beta must have shape \[B, T, HV\]"
    yield inputs, inputs | {"cu_seqlens": [0, 4, 30]}, "cu_seqlens must be a tensor"
    yield inputs, inputs | {"backend": "hopper"}, "backend='hopper' cannot run"


@with_ranks(3)
def test_every_rank_raises_and_the_group_works_on(group):
    for inputs, others, message in bad_calls():
        with pytest.raises((TypeError, ValueError), match=message):
            distributed.chunk_gated_delta_rule(**others if group.rank() == 1 else inputs, group=group)
    x = inputs["v"].flatten(2)
    calls = [partial(distributed.chunk_gated_delta_rule, **inputs), partial(distributed.causal_conv1d, x, x[0].T)]
    with pytest.raises(ValueError, match="agree on the function"):
        calls[group.rank() % 2](group=group)
    with pytest.raises(TypeError, match="group must be a ProcessGroup"):
        calls[0](group="cp")
    assert all(call(group=group)[0].isfinite().all() for call in calls)
