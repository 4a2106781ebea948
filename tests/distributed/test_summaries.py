"""A stretch's affine map on each back end, and the benchmark of one rank."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from cases import BF16, DEVICE, FP16, FP32, TOLERANCE, Case
from deltaflux import chunk_gated_delta_rule
from deltaflux.bench import runner
from deltaflux.bench.accuracy import GRADIENT_TOLERANCE, relative_error
from deltaflux.bench.inputs import Shape
from deltaflux.bench.jobs import JOBS, shards
from deltaflux.distributed.pieces import quickest_count
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.ops.delta_rule.summaries import carry, summarise, summarise_reverse
from deltaflux.runtime.devices import Gpu
from deltaflux.runtime.dispatch import why_unusable

OFFSETS, HEADS, VALUES = ((0, 640, 641, 900), 2, 128) if DEVICE.type == "cuda" else ((0, 18, 19), 1, 16)
CASE = Case(OFFSETS[-1], offsets=OFFSETS, heads=HEADS, values=VALUES, raw=True, state_v_first=True)


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("hopper", BF16), ("hopper", FP16), ("triton", BF16), ("cpu", FP32), ("torch", FP16)],
    ids=str,
)
def test_the_maps_of_the_state_and_of_its_gradient(backend, dtype):
    if reason := why_unusable(backend, DEVICE):
        pytest.skip(reason)
    inputs = replace(CASE, dtype=dtype, edit=lambda x: (x["beta"].sub_(2), x["A_log"].sub_(3))).inputs()
    problem, state = Problem(**inputs | {"initial_state": None}, backend=backend), inputs["initial_state"]
    wide = {name: inputs[name].double().requires_grad_() for name in ("q", "k", "v", "initial_state")}
    exact, upstream = chunk_gated_delta_rule(**inputs | wide), (inputs["v"].flip(1), state.flip(2))
    (gradient,) = torch.autograd.grad(exact, wide["initial_state"], upstream)

    step, matrix = summarise(problem)
    assert step.dtype == matrix.dtype == FP32
    assert relative_error(state @ matrix + step, exact[1], 1) <= TOLERANCE[dtype]
    entering = upstream[1] @ matrix.mT + summarise_reverse(problem, upstream[0])
    assert relative_error(entering, gradient, 1) <= GRADIENT_TOLERANCE[dtype][0]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("keys", [5, 128, 200] if DEVICE.type == "cuda" else [5, 96])
def test_carrying_keeps_float32s_accuracy(portable_backend, keys, reverse):
    problem = Problem(**CASE.inputs(), backend=portable_backend)
    joined = torch.randn(3, 2, 2, 7 + keys, keys, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    steps, maps = joined.div(keys**0.5).transpose(0, 1).split([7, keys], 3)
    expected = [joined[0, :, :, :12].double()]
    for n in (2, 1, 0) if reverse else (0, 1, 2):
        expected.append(expected[-1] @ (maps[:, n].mT if reverse else maps[:, n]).double())
        expected[-1][:, :, :7] += steps[:, n]
    for exact in (expected[::-1] if reverse else expected, expected[-1:]):
        states = torch.full_like(torch.stack(exact, 1), torch.nan, dtype=FP32)
        states[:, -1 if reverse else 0] = expected[0]
        with torch.autocast(DEVICE.type, BF16):
            carry(problem, steps, maps, states, reverse)
        assert relative_error(states, torch.stack(exact, 1), 1) < 1e-6


def test_pieces_fill_the_gpu_and_are_never_empty():
    pytest.importorskip("triton")
    count = partial(quickest_count, gpu=Gpu(amd=False, processors=132))
    assert all(60 < heads * count((1, 2**17, heads, 128)) < 600 for heads in (4, 8, 32, 48, 128))
    assert [count((1, tokens, 8, 128)) for tokens in (0, 1, 127)] == [1, 1, 1]


@pytest.mark.parametrize("job", shards.JOBS)
def test_the_benchmark_checks_one_rank_and_a_plain_call(job, monkeypatch):
    problems = {"tiny": lambda *arguments: shards._inputs(Shape(2, 4, (20,), keys=32, values=24), *arguments)}
    monkeypatch.setitem(JOBS, job, JOBS[job]._replace(problems=lambda gpu: problems))
    monkeypatch.setattr(runner.timing, "eager_time", lambda call, device: len(call()))
    measure = partial(runner.measure, job, "tiny", FP32, torch.device("cpu"), peers=[])
    ours, compiled, plain = measure(["auto", "compiled"])
    assert (ours.failure, compiled.failure, plain.failure) == (None, "a sharded call is not compiled", None)
    monkeypatch.setattr(shards._Alone, "gather", lambda shard, x: x.new_zeros(shards.RANKS, *x.shape))
    assert "is above" in next(measure(["auto"])).failure
