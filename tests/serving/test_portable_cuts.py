"""The `triton` back end's pieces of long sequences, and its use of the output as scratch."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from pool_cases import assert_prefills, index, pooled, require

from cases import BF16, DEVICE, FP16, FP32, Case, assert_right
from deltaflux import Checkpoints, Slots, chunk_gated_delta_rule, prefill_gated_delta_rule
from deltaflux.bench.inputs import Shape, make_inputs
from deltaflux.bench.timing import memory
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import Gpu
from differentiation import assert_right_gradients

# Two cuts, a sequence that stays whole, and one cut. Rows of 64 values hold the tiles.
CUT = Case(
    tokens=470, offsets=(3, 273, 290, 460), heads=1, raw=True, **({} if DEVICE.type == "cuda" else {"values": 64})
)
rule = partial(chunk_gated_delta_rule, backend="triton")


@pytest.fixture
def scan():
    require("triton")
    return backends.kernels("portable.scan")


@pytest.fixture
def _cut_short(scan, monkeypatch):
    schedule = backends.kernels("portable.config").Schedule
    monkeypatch.setattr(scan, "choose_schedule", lambda p, *_: schedule(p.v.shape[0] * p.v.shape[1] // 130, 130, 0))


@pytest.mark.usefixtures("_cut_short")
@pytest.mark.parametrize(
    "case",
    [CUT, replace(CUT, dtype=FP32), Case(tokens=270, batch=2, heads=1, keys=72, values=24, dtype=FP16)],
    ids=["bf16", "fp32", "dense-fp16"],
)
def test_pieces_join_exactly(case):
    inputs = case.inputs()
    assert_right(rule(**inputs), inputs)


@pytest.mark.usefixtures("_cut_short")
@pytest.mark.parametrize("dtype", [BF16, *(pytest.param(x, marks=pytest.mark.gpu) for x in (FP16, FP32))], ids=str)
def test_gradients_through_cuts(dtype):
    assert_right_gradients(rule, replace(CUT, dtype=dtype).inputs())


@pytest.mark.usefixtures("_cut_short")
@pytest.mark.parametrize("slots", [[2, 1, 0], [2, 1, -1]], ids=["in-place", "padding"])
def test_cuts_in_a_pool(slots):
    """The interpreter runs a sequence's closing piece, which overwrites its slot, before its opening one."""
    inputs, pages = pooled(CUT)
    kept = Checkpoints(inputs["state"], *(index(x).contiguous() for x in ([[128, 192], [0, 0], [0, 0]], [[4, 5]] * 3)))
    inputs |= {"state_indices": Slots(index(slots)), "checkpoints": kept}
    assert_prefills(partial(prefill_gated_delta_rule, backend="triton"), inputs, pages)


@pytest.mark.parametrize(
    ("heads", "lengths", "invariant", "cuts"),
    [
        (8, (32768,), False, 7),
        (8, (32768,), True, 0),
        (8, (256,), False, 0),
        (32, (4096,) * 8, False, 0),
        (64, (8192,), False, 0),
    ],
)
def test_only_few_long_chains_are_cut(scan, heads, lengths, invariant, cuts):
    v = torch.empty(1, sum(lengths), heads, 128, dtype=BF16, device="meta")
    problem = Problem(
        v, v, v, v[..., 0], v[..., 0], cu_seqlens=torch.zeros(len(lengths) + 1), batch_invariant=invariant
    )
    gpu = Gpu(amd=False, processors=132, large_products=True)
    assert scan.choose_schedule(problem, scan.choose_config(problem, gpu), gpu, False).cuts == cuts


@pytest.mark.gpu
@pytest.mark.usefixtures("scan")
def test_the_tiles_take_no_memory():
    inputs = make_inputs(Shape(16, 32, (4096,) * 8), "raw", BF16, DEVICE)
    rule(**inputs)  # The first call also plans the cuts that it compiles.
    assert memory(lambda: rule(**inputs))[1] <= 16 * inputs["g"].numel()
