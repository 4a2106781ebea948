"""The layer with a group, under DDP and FSDP2, the example, and FLA's `cp_context`."""

import copy
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import as_one_process, groups, own_tokens, summed, with_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from cases import DEVICE, FP64, PER_TOKEN, Case
from deltaflux import chunk_gated_delta_rule
from deltaflux.distributed.shard import Shard
from deltaflux.integrations import fla as ours
from deltaflux.nn import GatedDeltaNet
from differentiation import assert_right_gradients, exact_gradients

LENGTHS = {2: (30, 23), 3: (21, 2, 30), 4: (20, 1, 0, 32)}
OFFSETS = torch.tensor([0, 9, 9, 44, 53])
assert_close = partial(torch.testing.assert_close, rtol=1e-9, atol=1e-10)


def make_layer(**options):
    torch.manual_seed(0)
    layer = GatedDeltaNet(8, 0.5, head_dim=12, num_heads=1, num_v_heads=2, conv_bias=True, dtype=FP64, **options)
    torch.nn.init.constant_(layer.A_log, -1)
    return layer.to(DEVICE)


def tokens(batch, count=53):
    return torch.randn(batch, count, 8, dtype=FP64, generator=torch.Generator().manual_seed(1)).to(DEVICE)


def unsharded(layer, x, offsets):
    return layer(x, cu_seqlens=None if offsets is None else offsets.to(DEVICE))


def gradients(y, layer):
    y.square().sum().backward()
    return [x.grad for x in layer.parameters()]


@with_ranks(2, 3, 4)
def test_outputs_and_gradients(group):
    own = own_tokens(group, LENGTHS[group.size()])
    for batch, offsets in ((2, None), (1, OFFSETS)):
        layer, whole, x = make_layer(), make_layer(), tokens(batch).requires_grad_()
        part = x.detach()[:, own].requires_grad_()
        y, expected = layer(part, cu_seqlens=offsets, group=group), unsharded(whole, x, offsets)
        assert_close(y, expected[:, own])
        assert_close([summed(term, group) for term in gradients(y, layer)], gradients(expected, whole))
        assert_close(part.grad, x.grad[:, own])


@with_ranks(3)
def test_a_cache_carries_states_and_gradients_and_then_decodes(group):
    layer, whole, x, own = make_layer(), make_layer(), tokens(2, 107), own_tokens(group, LENGTHS[3])
    expected, cache = whole(x), layer.new_cache(2)
    y = [layer(segment[:, own], cache=cache, group=group) for segment in x.split(53, 1)[:2]][1]
    assert_close([summed(term, group) for term in gradients(y, layer)], gradients(expected[:, 53:106], whole))
    with torch.no_grad():
        cache = layer.new_cache(2)
        for segment in x.split(53, 1)[:2]:
            layer(segment[:, own], cache=cache, group=group)
        assert_close(layer(x[:, 106:], cache=cache), expected[:, 106:])


def replicate(layer, group):
    return torch.nn.parallel.DistributedDataParallel(layer, process_group=group)


def fully_shard(layer, group, device=DEVICE.type):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(layer, mesh=DeviceMesh.from_group(group, device))


def whole_of(x, group):
    """Through a plain collective, which gloo also has for a GPU."""
    if not hasattr(x, "to_local"):
        return x
    parts = [None] * group.size()
    dist.all_gather_object(parts, x.to_local().cpu(), group)
    return torch.cat(parts).to(DEVICE)


@pytest.mark.parametrize("wrap", [replicate, fully_shard])
@with_ranks(4)
def test_data_parallel_wrappers(group, wrap):
    """First each rank has its own row. Then the same ranks share the tokens, with activations recomputed."""
    model, rank, own = wrap(make_layer(), group), group.rank(), own_tokens(group, LENGTHS[4])
    sharded = partial(model, cu_seqlens=OFFSETS, group=group)
    for call, x, offsets in (
        (lambda x: model(x[rank : rank + 1]), tokens(4), None),
        (lambda x: sharded(x[:, own]), tokens(1), OFFSETS),
        (lambda x: checkpoint(sharded, x[:, own], use_reentrant=False), tokens(1), OFFSETS),
    ):
        whole = make_layer()
        model.zero_grad()
        means = [whole_of(x, group) for x in gradients(call(x), model)]
        assert_close([4 * mean for mean in means], gradients(unsharded(whole, x, offsets), whole))


@with_ranks(2)
def test_a_fully_sharded_layer_draws_its_parameters_and_makes_a_cache(group):
    layer = fully_shard(GatedDeltaNet(8, 1, 4, 4, device="meta"), group, "cpu").to_empty(device="cpu")
    layer.reset_parameters()
    rates = whole_of(layer.A_log.detach(), group).exp()
    assert ((rates > 0) & (rates <= 16)).all()
    assert type(layer.new_cache(1).state) is torch.Tensor


@with_ranks(2)
def test_the_layer_raises_on_every_rank(group):
    layer, x, first = make_layer(), tokens(1, 20), group.rank() == 0
    frozen = copy.deepcopy(layer).requires_grad_(False)
    for module, arguments, message in (
        (layer, {"hidden_states": x[..., :7]}, "hidden_states must have shape"),
        (layer, {"hidden_states": tokens(2, 20)}, "agree on hidden_states"),
        (layer, {"attention_mask": x[..., 0]}, "attention_mask must be None with a group"),
        (layer, {"cu_seqlens": OFFSETS}, "must be the same on each"),
        (layer, {"cache": layer.new_cache(1)}, "agree on tensor 0 of the cache"),
        (make_layer(conv_size=3), {}, "agree on q_conv1d.weight"),
        (frozen, {}, "agree on A_log"),
    ):
        call = partial(layer, x) if first else partial(module, **{"hidden_states": x} | arguments)
        with pytest.raises(ValueError, match=message):
            call(group=group)
    assert_close(layer(x, group=group), layer(x.repeat(1, 2, 1))[:, own_tokens(group, (20, 20))])


@with_ranks(3)
def test_the_examples_losses_do_not_depend_on_the_ranks(group):
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_long_context.py"))["train"]
    losses, expected = (train(DeviceMesh.from_group(x, "cpu"), tokens=200, steps=3) for x in (group, groups["alone"]))
    assert losses == pytest.approx(expected, rel=1e-4)
    assert losses[-1] < losses[0]


FLA_CASE = Case(tokens=60, offsets=(0, 7, 45, 60), keys=12, values=5, dtype=FP64, raw=True)


def fla_context(group):
    """What FLA builds for that case on three ranks."""
    offsets = torch.tensor([(0, 7, 20), (0, 20), (0, 5, 20)][group.rank()], dtype=torch.int32)
    ends = {"is_first_rank": group.rank() == 0, "is_last_rank": group.rank() == 2}
    return SimpleNamespace(group=group, cu_seqlens=offsets.to(DEVICE), cu_seqlens_cpu=None, **ends)


def assert_honours(function, context):
    def call(group, **inputs):
        return function(**inputs, cp_context=context)

    inputs = FLA_CASE.inputs() | {"initial_state": None, "output_final_state": False}
    sharded = as_one_process(call, context.group, (20, 20, 20), PER_TOKEN)
    assert_close(sharded(**inputs), chunk_gated_delta_rule(**inputs))
    assert_right_gradients(sharded, inputs, exact_gradients(inputs, chunk_gated_delta_rule))


@with_ranks(3)
def test_cp_context(group):
    assert_honours(ours.chunk_gated_delta_rule, fla_context(group))
    inputs = replace(FLA_CASE, tokens=20, offsets=None).inputs() | {"initial_state": None, "output_final_state": False}
    for changes, message in (
        ({"is_first_rank": True}, "same cu_seqlens, but differ at rank 1"),
        ({"cu_seqlens_cpu": torch.tensor([0, 19])}, "must rise from 0 to T = 20"),
    ):
        context = SimpleNamespace(**vars(fla_context(group)) | (changes if group.rank() == 1 else {}))
        with pytest.raises(ValueError, match=message):
            ours.chunk_gated_delta_rule(**inputs, cp_context=context)
    with pytest.raises(AssertionError, match="no initial or final state"):
        ours.chunk_gated_delta_rule(**inputs | {"output_final_state": True}, cp_context=fla_context(group))


@pytest.mark.xdist_group("fla")
def test_flas_own_contexts_give_the_same_neighbours():
    build = pytest.importorskip("fla.ops.cp.context").get_cp_cu_seqlens
    for offsets in ([0, 60], [0, 7, 45, 60], [0, 20, 21, 40, 60], [0, 19, 39, 60], [0, 1, 2, 25, 30, 60]):
        contexts = [build(torch.tensor(offsets), world_size=3, rank=rank, group="cp") for rank in range(3)]
        assert not any(map(ours.context.why_refused, contexts))
        marks, bounds = [ours.context.mark_of(x, x.cu_seqlens) for x in contexts], [0, 20, 40, 60]
        for rank, x in enumerate(contexts):
            joined = ours.context.join_offsets(rank, x.cu_seqlens.tolist(), bounds, marks)
            shard = Shard(None, rank, bounds, joined, "cpu")
            assert shard.cu_seqlens.tolist() == x.cu_seqlens.tolist()
            assert (len(shard.before), len(shard.after)) == (x.pre_num_ranks, x.post_num_ranks)
    zigzag = build(torch.tensor([0, 60]), world_size=3, rank=0, group="cp", layout="zigzag")
    with pytest.raises(NotImplementedError, match="layout 'contiguous', got 'zigzag'"):
        ours.chunk_gated_delta_rule(**FLA_CASE.inputs(), cp_context=zigzag)
