"""What is particular to the `cpu` back end. The shared cases run on it too."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numba
import pytest
import torch
from torch.nn.functional import normalize

import deltaflux
from cases import BF16, FP16, FP32, PER_TOKEN, RAGGED, TOLERANCE, Case, assert_right, assert_same_bits, decode_inputs
from deltaflux.bench import jobs, runner
from deltaflux.bench.accuracy import result_error
from deltaflux.bench.inputs import Shape, exact_result
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.cpu import backward
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.cpu import kernel, tiles, vectors
from differentiation import assert_right_gradients, gradients

chunk = partial(deltaflux.chunk_gated_delta_rule, backend="cpu")
recurrent = partial(deltaflux.recurrent_gated_delta_rule, backend="cpu")
decode = partial(deltaflux.decode_gated_delta_rule, backend="cpu")
each_form = pytest.mark.parametrize("form", [chunk, recurrent], ids=["chunk", "recurrent"])

SMALL = Case(keys=32, values=24, dtype=FP32)
PACKED = replace(RAGGED, key_heads=2, heads=8, keys=24, values=72, dtype=FP32, raw=True)


def own_gradients(inputs):
    return gradients(chunk, inputs, [inputs["v"], inputs["initial_state"]])


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_it_is_the_default_for_cpu_tensors():
    assert backends.choose(Problem(**SMALL.inputs("cpu"))) == "cpu"


@each_form
def test_threads_follow_torch_and_change_no_bit(form, set_threads, monkeypatch):
    counts, start, results, inputs = [], kernel._parallel_for, [], PACKED.inputs("cpu")
    monkeypatch.setattr(kernel, "_parallel_for", lambda *arguments: counts.append(arguments[1]) or start(*arguments))
    for threads in (1, 3, 19):
        set_threads(threads)
        results.append(form(**inputs))
    assert counts == [1, 3, 19]
    assert_right(results[0], inputs)
    assert_same_bits(results[1:], results[:-1])


@pytest.mark.parametrize("threads", [4, 8, 40], ids=["pairs-of-heads", "heads", "slices"])
def test_gradients_summed_over_tasks(threads, set_threads):
    inputs = replace(PACKED, tokens=50, offsets=(3, 45, 45), state_v_first=True).inputs("cpu")

    def threaded(**arguments):
        set_threads(threads)  # The reference has run by now.
        return chunk(**arguments)

    assert_right_gradients(threaded, inputs)
    assert_same_bits(own_gradients(inputs), own_gradients(inputs))


def test_nothing_is_read_from_the_workspace_before_it_is_written(monkeypatch):
    inputs = replace(PACKED, keys=21, values=35).inputs("cpu")
    monkeypatch.setattr(kernel, "_KEPT_BYTES", 0)
    results = []
    for byte in (0, 255):
        monkeypatch.setattr(kernel, "_new_memory", lambda size, byte=byte: torch.full((size,), byte, dtype=torch.uint8))
        results.append((chunk(**inputs), recurrent(**inputs), own_gradients(inputs)))
    assert_same_bits(*results)


def test_segments_change_no_bit(monkeypatch, set_threads):
    set_threads(1)
    inputs = replace(PACKED, keys=8, values=24, tokens=600, offsets=(0, 1, 80, 80, 160, 555)).inputs("cpu")
    whole = own_gradients(inputs)
    monkeypatch.setattr(backward, "_SEGMENT_BYTES", 0)
    assert_same_bits(own_gradients(inputs), whole)


def test_backward_memory_grows_with_the_root_of_the_length(monkeypatch, set_threads):
    sizes, allocate = [], kernel._new_memory
    monkeypatch.setattr(kernel, "_new_memory", lambda size: sizes.append(size) or allocate(size))
    set_threads(1)
    own_gradients(replace(SMALL, tokens=20_000, heads=1, keys=128, values=128).inputs("cpu"))
    assert 0 < max(sizes) < 100 * 128 * 128 * 4


@pytest.mark.parametrize("beta", [1, 1.9])
def test_gradients_with_one_repeated_key(beta):
    def edit(x):
        x["k"] = normalize(x["k"][:, :1].expand_as(x["k"]), dim=-1)
        x["g"].fill_(-0.001)
        x["beta"].fill_(beta)

    assert_right_gradients(chunk, replace(SMALL, tokens=512, keys=128, edit=edit).inputs("cpu"))


@pytest.mark.parametrize("g", [-1, -16, -28, -60])
def test_gate_gradients_under_strong_decay(g):
    assert_right_gradients(chunk, replace(SMALL, tokens=50, edit=lambda x: x["g"].fill_(g)).inputs("cpu"))


@each_form
@pytest.mark.parametrize("g", [0, -1e-5])
def test_rounding_does_not_build_up_over_a_long_memory(form, g):
    inputs = replace(SMALL, tokens=65536, heads=1, keys=64, values=16).inputs("cpu")
    inputs["g"].fill_(g)
    inputs["beta"].fill_(0.001)
    inputs["v"][:, 4096:] *= 1e-4
    assert result_error(form(**inputs), exact_result(inputs)) <= TOLERANCE[FP32]


@each_form
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_no_token_touches_an_earlier_output(form, poison):
    inputs = replace(SMALL, tokens=40, raw=True).inputs("cpu")
    clean, _ = form(**inputs)
    for name in PER_TOKEN:
        inputs[name][:, 23] = poison
    o, _ = form(**inputs)
    assert_same_bits(o[:, :23], clean[:, :23])
    assert not o[:, 23:].isfinite().any()


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_conversions_equal_those_of_torch(dtype):
    """An empty sequence passes its state through one way, and its gradient the other."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    wide = every.float()
    halfway = wide[:-1] / 2 + wide[1:] / 2
    upstream = torch.cat([wide, halfway, halfway.nextafter(wide[:-1]), halfway.nextafter(wide[1:])])
    upstream = torch.cat([upstream, torch.tensor([65520, 1e9, -3.4e38])]).view(1, 1, 512, 512)
    inputs = replace(SMALL, tokens=1, offsets=(0, 0), heads=1, keys=512, values=512).inputs("cpu")
    state = every.repeat(4).view(upstream.shape).requires_grad_()
    _, final = chunk(**inputs | {"initial_state": state})
    exactly = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
    exactly(final, state.float())
    exactly(torch.autograd.grad(final, state, upstream)[0], upstream.to(dtype))


@each_form
def test_denormals_are_flushed_in_the_kernel_alone(form):
    inputs = replace(SMALL, tokens=95).inputs("cpu")
    inputs["g"].fill_(-1)
    inputs["beta"].zero_()
    _, state = form(**inputs)
    assert state.abs().max() < 1e-39
    assert not vectors.machine()[0].startswith("x86") or not state.any()
    assert (torch.full((64,), 1e-38) / 16).all()


def test_a_replayed_call_checks_offsets_and_slots():
    inputs = decode_inputs(replace(SMALL, tokens=3, offsets=(0, 1, 2, 3)), [2, 0, 1], pool_size=3, device="cpu")
    decode(**inputs)
    before = inputs["state"].clone()
    for name, bad, message in (
        ("cu_seqlens", [0, 1, 2, 4], "between 0 and T = 3"),
        ("cu_seqlens", [-1, 0, 1, 2], "between 0 and T = 3"),
        ("cu_seqlens", [0, 1, 0, 1], "must not decrease"),
        ("cu_seqlens", [0, 2, 2, 3], "one token for each sequence"),
        ("state_indices", [0, 1, 3], "less than the number of slots"),
        ("state_indices", [1, 0, 1], "must not repeat a slot"),
    ):
        with pytest.raises(ValueError, match=message):
            decode(**inputs | {name: torch.tensor(bad)})
    assert_same_bits(inputs["state"], before)


@pytest.mark.skipif(sys.platform != "linux", reason="it reserves 4 GiB that it never touches")
def test_a_slot_beyond_32_bit_offsets():
    inputs = decode_inputs(replace(SMALL, tokens=1), device="cpu")
    near = inputs["state"].bfloat16()
    pool = torch.empty(2**31 + near.numel(), dtype=BF16).as_strided((3, *near.shape[1:]), (2**30, *near.stride()[1:]))
    pool[2:] = near
    o = decode(**inputs | {"state": pool, "state_indices": torch.tensor([2])})
    assert_same_bits((o, pool[2:]), (decode(**inputs | {"state": near}), near))


def step(seed):
    inputs = PACKED.inputs("cpu", seed)
    return chunk(**inputs), recurrent(**inputs), own_gradients(inputs)


def test_several_python_threads_at_once(set_threads):
    set_threads(2)
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits([*pool.map(step, range(8))], [*map(step, range(8))])


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_after_the_parent_used_threads(set_threads):
    set_threads(2)
    inputs = PACKED.inputs("cpu")
    expected = chunk(**inputs)[0]
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: chunk(**inputs)[0], **options)
    assert_same_bits([*loader], [expected])

    # A plain child still reports its parent's two threads.
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((chunk(**inputs)[0].numpy() != expected.numpy()).any()))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


CACHE_PROGRAM = """
import os, pathlib, typing, torch
from deltaflux.runtime.cpu.kernel import Kernel
from deltaflux.runtime.cpu.vectors import jit, rows_at, splat
from deltaflux.runtime.cpu.views import View, view

class Call(typing.NamedTuple):
    x: View

@jit
def fill(call, index, workspace):
    rows_at(call.x.address)[index] = splat(index)

def came_from_disk():
    kernel, x = Kernel(fill, Call), torch.empty(3, 16)
    kernel.launch(Call(view(x, 0, 0, 0, 0)), (x,), 3, 0, 0).start((x,))
    assert x[:, 5].tolist() == [0, 1, 2]
    return kernel._compiled.cache_hits == 1

assert [came_from_disk(), came_from_disk()] == [False, True]
assert [*pathlib.Path("cache").rglob("*.nbc")]
pathlib.Path("helper.py").write_text("# An edit beside the kernel")
assert [came_from_disk(), came_from_disk()] == [False, True]
os.environ["XDG_CACHE_HOME"] = os.path.abspath("helper.py")
assert [came_from_disk(), came_from_disk()] == [False, False]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the user's cache folder as on Linux")
def test_the_disk_cache_of_a_read_only_install(tmp_path):
    """A file in place of the cache's folder stops even the superuser."""
    shutil.copytree(Path(deltaflux.__file__).parent, tmp_path / "deltaflux", ignore=lambda *_: ["__pycache__"])
    (tmp_path / "deltaflux/runtime/cpu/__pycache__").touch()
    (tmp_path / "program.py").write_text(CACHE_PROGRAM)
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    subprocess.run([sys.executable, "program.py"], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("features", ["+avx512f", "+sse2"])
def test_the_register_blocking_of_other_processors(features, monkeypatch):
    monkeypatch.setattr(tiles, "machine", lambda: ("x86_64", "", features))

    @numba.njit
    def products(address):
        a = vectors.rows_at(address)
        tiles.contract(a + 32, a, a + 16, 16, 16, (address, 0, 0))
        tiles.decay_and_add_product(a + 48, a + 32, 0.5, 0, a, a + 16, 16)
        tiles.add_upper_product(a + 64, a + 48, a, a + 16)
        tiles.solve_lower(a + 64, a)

    x = torch.randn(5, 16, 16, generator=torch.Generator().manual_seed(0)) / 4
    products(x.data_ptr())
    a, b = x[:2]
    expected = torch.linalg.solve_triangular(a, a.T @ b / 2 + a @ b + a.tril().T @ b, upper=False, unitriangular=True)
    torch.testing.assert_close(x[4], expected)


@pytest.mark.parametrize("job", ["cpu-prefill", "cpu-decode", "cpu-training", "cpu-training-bfloat16"])
def test_the_benchmark_agrees_with_transformers(job, monkeypatch):
    problems = jobs.JOBS[job].problems
    shape = Shape(1, 2, (1, 1) if job == "cpu-decode" else (70, 3), keys=16, values=24)
    monkeypatch.setitem(
        jobs.JOBS, job, jobs.JOBS[job]._replace(problems=partial(problems.func, problems.args[0], [shape]))
    )
    monkeypatch.setattr(runner.timing, "eager_time", lambda call, device: 1.0)
    dtype = jobs.JOBS[job].dtype or FP32
    rows = [*runner.measure(job, str(shape), dtype, torch.device("cpu"), ["cpu"], ["transformers"])]
    assert [row.error <= TOLERANCE[dtype] for row in rows] == [True, True]
    assert problems(True) == {}
