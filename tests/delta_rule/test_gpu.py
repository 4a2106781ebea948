"""What only a GPU can show: large sizes, graphs, streams, races and device assertions."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from cases import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    PER_TOKEN,
    RAGGED,
    TOLERANCE,
    Case,
    assert_right,
    assert_same_bits,
    decode_inputs,
)
from deltaflux import chunk_gated_delta_rule, decode_gated_delta_rule
from deltaflux.bench.accuracy import result_error
from deltaflux.bench.inputs import Shape, exact_result, make_decode_inputs, make_dense_inputs, make_inputs
from deltaflux.bench.jobs.delta_rule import PREFILL_SHAPES
from deltaflux.bench.timing import memory
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.devices import describe_gpu
from deltaflux.runtime.dispatch import why_unusable
from large import large

pytestmark = pytest.mark.gpu


def assert_equivalent(actual, expected, variant):
    """Kernels give a sequence that they do not cut the same bits in any batch; cuBLAS need not."""
    if variant in ("torch", "hopper-cut"):
        assert result_error(actual, [x.double() for x in expected]) <= TOLERANCE[BF16]
    else:
        assert_same_bits(actual, expected)


@large
def test_offsets_beyond_32_bits(run, variant):
    if torch.cuda.mem_get_info()[0] < 45 * 2**30:
        pytest.skip("needs 45 GiB")
    k = torch.randn(16, 17477, 64, 128, dtype=BF16, device=DEVICE)
    beta = torch.rand(16, 17477, 64, device=DEVICE)
    inputs = {"q": k, "k": k, "v": k, "g": -0.002 * beta, "beta": beta}
    options = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}
    assert k.numel() > 2**31
    last = [x[-1:].clone() for x in run(inputs | options)]
    assert_equivalent(last, run({name: x[-1:].clone() for name, x in inputs.items()} | options), variant)


@large
def test_more_programs_than_a_grid_axis_holds(run, backend):
    inputs = make_inputs(Shape(16, 32, (1, 6) * 1025), "mixed", BF16, DEVICE)
    o, final_state = run(inputs)
    for sequences in (slice(0, 1025), slice(1025, 2050)):
        offsets = inputs["cu_seqlens"][sequences.start : sequences.stop + 1]
        tokens = slice(int(offsets[0]), int(offsets[-1]))
        half = {name: inputs[name][:, tokens] for name in PER_TOKEN}
        half |= {"initial_state": inputs["initial_state"][sequences], "cu_seqlens": offsets - offsets[0]}
        assert_equivalent((o[:, tokens], final_state[sequences]), run(inputs | half), backend)


@large
@pytest.mark.parametrize("shape", [PREFILL_SHAPES[3], Shape(16, 32, (4096,) * 8)], ids=str)
def test_bits_repeat_beside_a_busy_stream(run, backend, shape):
    inputs = make_inputs(shape, "raw", BF16, DEVICE)
    first = run(inputs)
    assert result_error(first, exact_result(inputs)) <= TOLERANCE[BF16]
    load, other = torch.randn(2048, 2048, dtype=BF16, device=DEVICE), torch.cuda.Stream()
    differences = torch.zeros((), device=DEVICE)
    for repeat in range(10 if backend == "torch" else 200):
        with torch.cuda.stream(other):
            for _ in range(repeat % 8):
                load @ load
        differences += sum((a != b).any() for a, b in zip(run(inputs), first, strict=True))
    assert differences == 0


@large
@pytest.mark.parametrize(("name", "per_token", "per_processor"), [("hopper", 0, 2**17), ("triton", 21, 3 * 2**16)])
@pytest.mark.parametrize(
    ("shape", "cut"), [(Shape(16, 48, (8192,)), False), (Shape(16, 32, (8192,)), True), (Shape(2, 8, (32768,)), True)]
)
def test_kernels_store_no_state_per_chunk(shape, cut, name, per_token, per_processor):
    """A sequence that is cut takes a map and some states for each processor. `per_token` is for each head."""
    if reason := why_unusable(name, DEVICE):
        pytest.skip(reason)
    inputs = make_inputs(shape, "raw", BF16, DEVICE)
    call = partial(chunk_gated_delta_rule, **inputs, backend=name)
    call()
    assert memory(call)[1] <= per_token * inputs["g"].numel() + cut * per_processor * describe_gpu(DEVICE).processors


@pytest.mark.parametrize("layout", ["v-first", "k-first"])
def test_a_batch_of_short_sequences_that_fills_the_gpu(run, layout):
    inputs = make_dense_inputs(Shape(16, 32, (7,) * 40), layout, BF16, DEVICE)
    assert result_error(run(inputs), exact_result(inputs)) <= TOLERANCE[BF16]


def test_graph_replay_reads_new_offsets(run):
    inputs = Case(tokens=512, offsets=(0, 256, 512, 512), raw=True).inputs()
    run(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(inputs)
    for offsets in ((0, 1, 130, 512), (0, 70, 70, 300)):
        inputs["cu_seqlens"].copy_(torch.tensor(offsets))
        graph.replay()
        assert_same_bits(result, run(inputs))
        assert_right(result, inputs)


def test_the_current_stream_is_used_and_the_host_never_waits(run):
    inputs = replace(RAGGED, raw=True).inputs()
    expected = run(inputs)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(inputs["v"])
            torch.cuda._sleep(10**8)
            result = run(inputs | {"v": late.copy_(inputs["v"])})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.parametrize("backend", [None, "triton", "hopper"])
def test_new_sizes_compile_nothing(backend, monkeypatch):
    from deltaflux.runtime.launch import Launch

    if backend and (reason := why_unusable(backend, DEVICE)):
        pytest.skip(reason)
    # Triton would specialise on these ones, if it were let.
    chunk_gated_delta_rule(**Case(tokens=1, heads=1, keys=72, values=128).inputs(), backend=backend)
    monkeypatch.setattr(Launch, "compile", lambda self: pytest.fail("compiled again"))
    for batch, tokens, heads in ((1, 16, 2), (3, 77, 3), (64, 3, 2), (64, 20, 2)):
        inputs = Case(tokens=tokens, batch=batch, heads=heads, keys=72, values=128).inputs()
        assert_right(chunk_gated_delta_rule(**inputs, backend=backend), inputs)


@pytest.mark.parametrize(
    ("dtype", "keys", "fastest"), [(BF16, 128, "hopper"), (FP16, 96, "hopper"), (FP32, 64, "triton")]
)
def test_the_default_is_the_fastest_back_end(dtype, keys, fastest):
    expected = next(name for name in (fastest, "triton", "torch") if not why_unusable(name, DEVICE))
    assert backends.choose(Problem(**Case(dtype=dtype, keys=keys).inputs())) == expected


@pytest.mark.parametrize("lengths", [(8192,), (3011, 17, 1290, 640, 2203, 1, 777, 253)], ids=["one", "ragged"])
def test_thousands_of_calls_back_to_back(lengths):
    """Overlapping launches on a full GPU show races at the start and the end of a program."""
    inputs = make_inputs(Shape(16, 32, lengths), "mixed", BF16, DEVICE)
    first = chunk_gated_delta_rule(**inputs)
    for _ in range(3000):
        last = chunk_gated_delta_rule(**inputs)
    assert_same_bits(last, first)


def assert_fails_on_the_device(statement, message):
    """A failed assertion ends the CUDA context, so it gets a process of its own."""
    program = f"import sys; sys.path.append({str(Path(__file__).parents[1])!r}); import torch; from cases import *\n"
    program += f"from deltaflux import *\n{statement}\ntorch.cuda.synchronize()"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert process.returncode != 0
    assert message in process.stdout + process.stderr


@pytest.mark.parametrize("offsets", [(0, 90, 50), (0, 50, 10**6)], ids=["decreasing", "past-the-end"])
def test_bad_offsets_fail_a_device_assertion(variant, backend, offsets):
    if variant in ("hopper-wide", "hopper-cut"):
        pytest.skip("a forced schedule does not reach another process")
    form = "recurrent" if variant == "triton-recurrent" else "chunk"
    call = f"{form}_gated_delta_rule(**Case(offsets={offsets}).inputs(), backend={backend!r})"
    assert_fails_on_the_device(call, "cu_seqlens must not decrease")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("decode_inputs(Case(tokens=1, batch=2), slots=[0, 10**6], pool_size=3)", "less than the number of slots"),
        ("decode_inputs(Case(tokens=2, offsets=(0, 0, 2)))", "decode takes one token for each sequence"),
    ],
    ids=["slot", "length"],
)
def test_bad_decode_indices_fail_a_device_assertion(portable_backend, inputs, message):
    assert_fails_on_the_device(f"decode_gated_delta_rule(**{inputs}, backend={portable_backend!r})", message)


@large
@pytest.mark.parametrize("padding", [0, 4096])
def test_decode_at_a_slot_beyond_32_bits(portable_backend, padding):
    inputs = decode_inputs(Case(tokens=1, key_heads=16, heads=32, keys=128, values=128, raw=True))
    memory = torch.zeros(4102, 32 * 128 * 128 + padding, device=DEVICE)
    pool = memory[:, : 32 * 128 * 128].view(4102, 32, 128, 128)
    pool[[1, 4100]] = inputs["state"]
    low, high = (
        decode_gated_delta_rule(
            **inputs | {"state": pool}, state_indices=torch.tensor([slot], device=DEVICE), backend=portable_backend
        )
        for slot in (1, 4100)
    )
    assert_same_bits((high, pool[4100]), (low, pool[1]))
    assert not torch.equal(pool[1], inputs["state"][0])
    assert memory.any(1).nonzero().flatten().tolist() == [1, 4100]


@large
def test_decode_with_more_programs_than_a_grid_axis_holds(portable_backend):
    inputs = make_decode_inputs(Shape(16, 64, (1,) * 1024), "v-first", BF16, DEVICE) | {"backend": portable_backend}
    state = inputs["state"].clone()
    o = decode_gated_delta_rule(**inputs | {"state": state})
    for rows in (slice(0, 512), slice(512, 1024)):
        half = inputs | {name: inputs[name][rows] for name in (*PER_TOKEN, "state")}
        assert_equivalent((o[rows], state[rows]), (decode_gated_delta_rule(**half), half["state"]), portable_backend)


def test_decode_replays_from_a_graph_with_new_slots(portable_backend):
    inputs = decode_inputs(Case(tokens=1, batch=3, raw=True), slots=[0, 1, 2], pool_size=5)
    inputs["backend"] = portable_backend
    decode_gated_delta_rule(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = decode_gated_delta_rule(**inputs)
    for slots in ([4, -1, 0], [-1, -1, -1], [2, 3, 1]):
        inputs["state_indices"].copy_(torch.tensor(slots))
        pool = inputs["state"].clone()
        graph.replay()
        assert_same_bits((o, inputs["state"]), (decode_gated_delta_rule(**inputs | {"state": pool}), pool))
