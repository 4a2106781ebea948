"""Layouts, gradients, tracing and errors of the stages."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from stage_cases import DENSE, RAGGED, RESULTS, SHORT, STAGES, arguments, backend_of, call, chain, prepare

import deltaflux
from cases import BF16, DEVICE, FP32, FP64, PER_TOKEN, Case, assert_same_bits, to, zeros
from deltaflux.bench import runner
from deltaflux.bench.accuracy import relative_error
from deltaflux.bench.inputs import Shape
from deltaflux.bench.jobs import stages as jobs

LEAVES = (*PER_TOKEN, "initial_state")
SMALL = Case(tokens=70, offsets=(1, 3, 69), keys=8, values=4, dtype=FP32)


def _slice_of_projection(x):
    return torch.cat([x.flatten(2)] * 3, -1).chunk(3, -1)[1].view(x.shape)


def _unaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@pytest.mark.parametrize(
    "relayout",
    [_slice_of_projection, _unaligned, lambda x: x.transpose(1, 2).contiguous().transpose(1, 2)],
    ids=["slice", "unaligned", "heads-first"],
)
def test_strides_change_nothing(portable_backend, relayout):
    x = prepare(replace(DENSE, tokens=5))
    strided = {name: relayout(value) if torch.is_tensor(value) else value for name, value in x.items()}
    for stage in STAGES:
        assert_same_bits(call(stage, strided, portable_backend), call(stage, x, portable_backend))


def test_a_repeated_call_reads_its_new_inputs(portable_backend):
    first, second = (prepare(replace(SHORT, tokens=9), seed=seed) for seed in (0, 1))
    for stage in STAGES:
        results = [call(stage, x, portable_backend) for x in (first, second, first)]
        assert_same_bits(results[0], results[2])
        assert not any(torch.equal(results[0][name], results[1][name]) for name in results[0])


def test_nan_stays_in_its_sequence(portable_backend):
    inputs = replace(RAGGED, tokens=12, offsets=(0, 5, 12)).inputs()
    o, state = chain(inputs, portable_backend)
    for name in PER_TOKEN:
        inputs[name][:, :5] = torch.nan
    spoilt_o, spoilt_state = chain(inputs, portable_backend)
    assert spoilt_o[:, :5].isnan().all()
    assert_same_bits((spoilt_o[:, 5:], spoilt_state[1]), (o[:, 5:], state[1]))


def test_autocast_changes_nothing():
    x = prepare(SMALL)
    plain = [call(stage, x, "torch") for stage in RESULTS]
    with torch.autocast(DEVICE.type, BF16):
        assert_same_bits([call(stage, x, "torch") for stage in RESULTS], plain)


def gradients(function, inputs):
    leaves = {name: inputs[name].detach().requires_grad_() for name in LEAVES}
    results = function(inputs | leaves)
    random = partial(torch.randn, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad(results, [*leaves.values()], [random(x.shape).to(x) for x in results])


def assert_gradients_right(function, inputs):
    wide = to("cpu", inputs | {name: inputs[name].double() for name in LEAVES})
    exact = gradients(lambda x: deltaflux.reference.gated_delta_rule(**x), wide)
    for name, actual, expected in zip(LEAVES, gradients(function, inputs), exact, strict=True):
        assert relative_error(actual.cpu(), expected, 1 if name == "initial_state" else 2) <= 5e-5, name


@pytest.mark.parametrize("case", [SMALL, replace(SMALL, offsets=None, edit=lambda x: x["g"][:, 9].fill_(-1e5))])
def test_the_chain_has_the_gradients_of_the_rule(portable_backend, case):
    inputs = case.inputs()
    assert_gradients_right(partial(chain, backend=portable_backend), inputs)


def test_gradients_without_tokens():
    inputs = Case(tokens=0, offsets=(0, 0), dtype=FP32).inputs()
    *empty, state = gradients(partial(chain, backend=None), inputs)
    assert [x.shape for x in empty] == [inputs[name].shape for name in PER_TOKEN]
    assert state.all()


def test_a_compiled_chain(compile_fully):
    def rule(q, k, v, g, beta, cu_seqlens, **states):
        G = deltaflux.chunk_cumsum(g, cu_seqlens=cu_seqlens)
        A_inv = deltaflux.solve_tril(deltaflux.chunk_kkt(k, beta, G, cu_seqlens=cu_seqlens), cu_seqlens)
        w, u = deltaflux.chunk_w_u(k, v, beta, A_inv, G, cu_seqlens=cu_seqlens)
        h, v_new, state = deltaflux.chunk_fwd_h(k, w, u, G, cu_seqlens=cu_seqlens, output_final_state=True, **states)
        return deltaflux.chunk_fwd_o(q, k, v_new, h, G, cu_seqlens=cu_seqlens), state

    compiled = compile_fully(rule, dynamic=True)
    for case in (SMALL, replace(SMALL, tokens=140, offsets=(0, 9, 20, 21, 140))):
        assert_gradients_right(lambda x: compiled(**{name: x[name] for name in (*LEAVES, "cu_seqlens")}), case.inputs())


@pytest.mark.parametrize(
    ("stage", "change", "error", "message"),
    [
        ("solve_tril", {"A": zeros(1, 9, 2, 48)}, ValueError, "a block size C of 16, 32 or 64, got C = 48"),
        ("solve_tril", {"A": zeros(9, 2, 16)}, ValueError, "A must have shape [B, T, H, C], got [9, 2, 16]"),
        ("solve_tril", {"output_dtype": torch.int32}, TypeError, "output_dtype must be a floating-point dtype"),
        ("solve_tril", {"backend": "hopper"}, ValueError, "this operation does not have it"),
        ("solve_tril", {"output_dtype": FP64, "backend": "triton"}, ValueError, "got torch.float64"),
        ("chunk_kkt", {"G": zeros(1, 8, 2)}, ValueError, "G must have shape [B, T, HV] = [1, 9, 2], got [1, 8, 2]"),
        ("chunk_kkt", {"k": zeros(1, 9, 3, 8)}, ValueError, "multiple of the 3 heads of k, got 2 heads"),
        ("chunk_kkt", {"k": zeros(1, 9, 0, 8)}, ValueError, "k must have heads and columns"),
        ("chunk_kkt", {"beta": 1.0}, TypeError, "beta must be a tensor, got float"),
        (
            "chunk_w_u",
            {"A_inv": zeros(1, 9, 2, 32)},
            ValueError,
            "A_inv must have shape [B, T, HV, 64] = [1, 9, 2, 64]",
        ),
        ("chunk_fwd_h", {"w": zeros(1, 9, 2, 4)}, ValueError, "w must have shape [B, T, HV, K] = [1, 9, 2, 8]"),
        ("chunk_fwd_h", {"initial_state": zeros(2, 2, 4, 8)}, ValueError, "[N, HV, K, V] = [2, 2, 8, 4]"),
        ("chunk_fwd_h", {"chunk_size": 32}, TypeError, "unexpected keyword argument 'chunk_size'"),
        ("chunk_fwd_h", {"cu_seqlens": zeros(3)}, TypeError, "cu_seqlens must have dtype"),
        ("chunk_fwd_o", {"h": zeros(1, 1, 2, 8, 4)}, ValueError, "[B, NT, HV, K, V] = [1, 2, 2, 8, 4]"),
        ("chunk_fwd_o", {"scale": "1"}, TypeError, "scale must be a number or None, got str"),
        ("chunk_cumsum", {"g": zeros(2, 9, 2)}, ValueError, "packed into B = 1, got B = 2"),
    ],
)
def test_bad_argument(stage, change, error, message):
    x = prepare(replace(SMALL, tokens=9, offsets=(0, 2, 9)))
    with pytest.raises(error, match=re.escape(message)):
        getattr(deltaflux, stage)(**arguments(stage, x) | change)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU fails a device assertion instead")
@pytest.mark.parametrize("stage", RESULTS)
def test_bad_offsets(portable_backend, stage):
    x = prepare(replace(SMALL, tokens=9, offsets=(0, 9)))
    call(stage, x, backend_of(stage, portable_backend))
    x["cu_seqlens"][1] = 10
    with pytest.raises(ValueError, match="cu_seqlens must not decrease"):
        call(stage, x, backend_of(stage, portable_backend))


@pytest.mark.parametrize("job", jobs.JOBS)
def test_the_benchmark_checks_and_times(job, monkeypatch):
    monkeypatch.setattr(jobs, "_CPU_SHAPE", Shape(1, 2, (70, 3), keys=16, values=24))
    monkeypatch.setattr(runner.timing, "_EAGER_SECONDS", 0)
    cpu = torch.device("cpu")
    (row,) = runner.measure(job, next(iter(jobs.JOBS[job].problems(False))), FP32, cpu, ["auto"], [])
    assert row.failure is None
    assert row.error < 1e-5
