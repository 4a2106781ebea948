"""The operations on DTensors, against the same calls on whole tensors. gloo redistributes only on the CPU."""

from functools import cache, partial

import pytest
import torch
from ranks import with_ranks
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from cases import FP32, PER_TOKEN, Case
from deltaflux import causal_conv1d, chunk_gated_delta_rule, distributed, gated_delta_gates, gated_rms_norm


@cache
def mesh_of(group):
    return init_device_mesh("cpu", (2, 2)) if group.size() == 4 else DeviceMesh.from_group(group, "cpu")


def place(x, mesh, axes):
    """Sharded on one axis, or replicated with None, for each dimension of the mesh."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    return distribute_tensor(x, mesh, [Replicate() if n is None else Shard(n) for n in axes], src_data_rank=None)


def assert_same_as_whole(function, inputs, mesh, layout, plain=None):
    """The inputs that `layout` does not name stay plain tensors."""

    def run(function, inputs):
        floats = {name: x for name, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
        leaves = {name: x.detach().requires_grad_() for name, x in floats.items()}
        results = function(**inputs | leaves)
        results = [results] if torch.is_tensor(results) else results
        whole = [getattr(x, "full_tensor", x.clone)() for x in results]
        gradients = torch.autograd.grad(sum(x.square().sum() for x in whole), [*leaves.values()])
        return results, [*whole, *(getattr(x, "full_tensor", x.clone)() for x in gradients)]

    placed = {name: place(inputs[name], mesh, axes) for name, axes in layout.items()}
    results, actual = run(function, inputs | placed)
    assert results[0].placements == next(iter(placed.values())).placements
    for x, expected in zip(actual, run(plain or function, inputs)[1], strict=True):
        assert (x - expected).norm() <= 1e-5 * expected.norm()


def rule_inputs(**options):
    sizes = {"tokens": 20, "key_heads": 2, "heads": 4, "keys": 16, "values": 8, "dtype": FP32, "raw": True}
    return Case(**sizes | options).inputs("cpu")


def random(**shapes):
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


@with_ranks(2)
def test_the_rule(group):
    check = partial(assert_same_as_whole, chunk_gated_delta_rule, mesh=mesh_of(group))
    for batch in (3, 1):
        check(rule_inputs(batch=batch), layout=dict.fromkeys((*PER_TOKEN, "initial_state"), (0,)) | {"A_log": [None]})
    heads = dict.fromkeys(PER_TOKEN, (2,)) | {"initial_state": [1], "A_log": [0]}
    check(rule_inputs(offsets=(0, 7, 20)), layout=heads)
    check(rule_inputs(batch=2), layout=heads | {"k": [None], "v": [0], "g": [1]})


@with_ranks(4)
def test_batch_and_heads_together(group):
    mesh = mesh_of(group)
    assert_same_as_whole(chunk_gated_delta_rule, rule_inputs(batch=2), mesh, dict.fromkeys(PER_TOKEN, (0, 2)))
    inputs = random(x=(3, 20, 8), weight=(8, 4), bias=(8,), initial_state=(3, 8, 3)) | {"output_final_state": True}
    assert_same_as_whole(causal_conv1d, inputs, mesh, {"x": (0, 2), "weight": (None, 0)})


@with_ranks(2)
def test_the_gates_and_the_norm_on_any_axis_of_tokens_or_heads(group):
    gates, norm = random(a=(3, 5, 4), b=(3, 5, 4), A_log=(4,), dt_bias=(4,)), random(x=(3, 5, 4, 8), weight=(8,))
    for axis in range(3):
        assert_same_as_whole(gated_delta_gates, gates, mesh_of(group), {"a": [axis], "b": [axis], "A_log": [None]})
        inputs = norm | {"gate": norm["x"].flip(0)}
        assert_same_as_whole(gated_rms_norm, inputs, mesh_of(group), {"x": [axis], "gate": [axis]})


@with_ranks(1)
def test_compiled(group):
    compiled = torch.compile(chunk_gated_delta_rule, fullgraph=True, backend="aot_eager")
    layout = dict.fromkeys(PER_TOKEN, (2,)) | {"initial_state": [1], "A_log": [0], "dt_bias": [0]}
    assert_same_as_whole(compiled, rule_inputs(), mesh_of(group), layout, chunk_gated_delta_rule)


@with_ranks(2)
def test_what_cannot_run_locally_is_refused(group):
    mesh = mesh_of(group)
    for inputs, layout, error, message in (
        (rule_inputs(), {"q": [1]}, ValueError, r"sharded on axes \[0, 2\], got Shard\(dim=1\); deltaflux.distributed"),
        (rule_inputs(key_heads=1), {"q": [2]}, ValueError, "needs a multiple of 2 of them, got 1"),
        (rule_inputs(offsets=(0, 20)), {"q": [0]}, ValueError, "cannot be sharded on batch"),
        (rule_inputs(), {"A_log": [0]}, TypeError, "q must be a DTensor like A_log"),
        (
            rule_inputs(batch=2) | {"g": torch.zeros(3, 20, 4)},
            {"q": [0]},
            ValueError,
            r"\[2, 20, 4\], got \[3, 20, 4\]",
        ),
    ):
        with pytest.raises(error, match=message):
            chunk_gated_delta_rule(**inputs | {name: place(inputs[name], mesh, axes) for name, axes in layout.items()})
    with pytest.raises(TypeError, match="v must be this rank's own tensor"):
        distributed.chunk_gated_delta_rule(**rule_inputs() | {"v": place(rule_inputs()["v"], mesh, [1])}, group=mesh)
