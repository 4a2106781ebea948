"""A stretch's affine map on each back end, and the benchmark of one rank."""

from dataclasses import replace

import pytest
import torch

from cases import BF16, DEVICE, FP16, FP32, TOLERANCE, Case
from deltaflux import chunk_gated_delta_rule
from deltaflux.bench import runner
from deltaflux.bench.accuracy import GRADIENT_TOLERANCE, relative_error
from deltaflux.bench.inputs import Shape
from deltaflux.bench.jobs import JOBS, shards
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.ops.delta_rule.summaries import compose, summarise, summarise_reverse
from deltaflux.runtime.dispatch import why_unusable

SIZES = {"tokens": 700, "batch": 2, "values": 64} if DEVICE.type == "cuda" else {"tokens": 20, "heads": 1, "values": 16}
CASE = Case(**SIZES, raw=True, state_v_first=True, edit=lambda x: (x["beta"].sub_(2), x["A_log"].sub_(3)))


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [("hopper", BF16), ("hopper", FP16), ("triton", BF16), ("cpu", FP32), ("torch", FP16)],
    ids=str,
)
def test_the_maps_of_the_state_and_of_its_gradient(backend, dtype):
    if reason := why_unusable(backend, DEVICE):
        pytest.skip(reason)
    inputs = replace(CASE, dtype=dtype).inputs()
    problem, state = Problem(**inputs, backend=backend), inputs["initial_state"]
    wide = {name: inputs[name].double().requires_grad_() for name in ("q", "k", "v", "initial_state")}
    exact, upstream = chunk_gated_delta_rule(**inputs | wide), (inputs["v"].flip(1), state.flip(2))
    (gradient,) = torch.autograd.grad(exact, wide["initial_state"], upstream)

    step, matrix = summarise(problem._replace(initial_state=None), with_map=True)
    for leaving in (compose(state, [step], [matrix]), summarise(problem, with_map=False)[0]):
        assert leaving.dtype == FP32
        assert relative_error(leaving, exact[1], 1) <= TOLERANCE[dtype]
    step = summarise_reverse(problem, upstream[0], None)
    for entering in (compose(upstream[1], [step], [matrix.mT]), summarise_reverse(problem, *upstream)):
        assert relative_error(entering, gradient, 1) <= GRADIENT_TOLERANCE[dtype][0]


@pytest.mark.parametrize("job", shards.JOBS)
def test_the_benchmark_checks_one_rank_and_a_plain_call(job, monkeypatch):
    problems = {"tiny": lambda *arguments: shards._inputs(Shape(2, 4, (20,), keys=32, values=24), *arguments)}
    monkeypatch.setitem(JOBS, job, JOBS[job]._replace(problems=lambda gpu: problems))
    monkeypatch.setattr(runner.timing, "eager_time", lambda call, device: len(call()))
    dtype = BF16 if DEVICE.type == "cuda" else FP32
    ours, compiled, plain = runner.measure(job, "tiny", dtype, DEVICE, ["auto", "compiled"], [])
    assert (ours.failure, compiled.failure, plain.failure) == (None, "a sharded call is not compiled", None)
    monkeypatch.setattr(shards._Alone, "gather", lambda shard, x: x.new_zeros(shards.RANKS, *x.shape))
    assert "is above" in next(runner.measure(job, "tiny", dtype, DEVICE, ["auto"], [])).failure
