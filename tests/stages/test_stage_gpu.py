"""What only a GPU shows of the stages: large sizes, graphs, races and TF32."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from stage_cases import RAGGED, STAGES, assert_stage_right, call, chain, poison_results, prepare  # noqa: F401

from cases import BF16, DEVICE, FP16, FP32, Case, assert_same_bits
from deltaflux import chunk_fwd_h, chunk_gated_delta_rule
from deltaflux.bench.accuracy import result_error
from deltaflux.bench.inputs import Shape, make_inputs
from deltaflux.runtime.dispatch import why_unusable
from large import large

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poison_results")]


@pytest.fixture(params=["hopper", "triton"])
def backend(request):
    if reason := why_unusable(request.param, DEVICE):
        pytest.skip(reason)
    return request.param


@pytest.mark.parametrize(
    ("dtype", "keys", "values"), [(FP16, 64, 64), (FP16, 100, 100), (BF16, 96, 192), (FP32, 64, 64)]
)
def test_other_sizes(dtype, keys, values):
    """Triton 3.6 has miscompiled products that feed each other on Hopper, as those of `chunk_fwd_o` do."""
    x = prepare(Case(tokens=300, batch=2, keys=keys, values=values, dtype=dtype))
    for stage in ("chunk_fwd_h", "chunk_fwd_o"):
        assert_stage_right(stage, x, None)


def test_tf32_only_where_it_is_allowed(backend, monkeypatch):
    x = prepare(replace(RAGGED, dtype=FP32))
    stages = ("chunk_fwd_h",) if backend == "hopper" else ("chunk_kkt", "chunk_w_u", "chunk_fwd_h", "chunk_fwd_o")
    full = [assert_stage_right(stage, x, backend) for stage in stages]
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
        quick = [assert_stage_right(stage, x, backend, tolerance=2e-3) for stage in stages]
        assert_stage_right("solve_tril", x, None)
    assert torch.version.hip or not any(
        torch.equal(a[name], b[name]) for a, b in zip(full, quick, strict=True) for name in a
    )
    assert_same_bits([call(stage, x, backend) for stage in stages], full)


def test_a_graph_replays_with_other_offsets(backend):
    inputs = replace(RAGGED, tokens=512, offsets=(0, 256, 512, 512)).inputs()
    chain(inputs, backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = chain(inputs, backend)
    inputs["cu_seqlens"].copy_(torch.tensor([0, 1, 130, 500]))
    graph.replay()
    assert_same_bits(captured, chain(inputs, backend))


@pytest.mark.parametrize("lengths", [(2000,), (3011, 17, 0, 1290, 640, 1, 777) * 6], ids=["few", "many"])
def test_the_same_bits_on_a_busy_gpu(backend, lengths):
    inputs = make_inputs(Shape(1, 2, lengths, 128, 192), "slow", BF16, DEVICE) | {"state_v_first": False}
    inputs["initial_state"] = inputs["initial_state"].mT.contiguous()
    inputs["cu_seqlens"] = inputs["cu_seqlens"].long()
    first, other, busy = chain(inputs, backend), torch.cuda.Stream(), torch.zeros(2**24, device=DEVICE)
    assert result_error(first, [x.double() for x in chunk_gated_delta_rule(**inputs, backend="torch")]) <= 8e-3
    for _ in range(30):
        with torch.cuda.stream(other):
            busy.sin_()
        assert all(map(torch.equal, chain(inputs, backend), first))


@large
def test_offsets_beyond_32_bits(backend):
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB")
    x = prepare(Case(tokens=1024))
    batch = 2**31 // x["h"].numel() + 1
    k, w, u, G = (x[name].repeat(batch, *[1] * (x[name].dim() - 1)) for name in "kwuG")
    h, v_new = chunk_fwd_h(k, w, u, G, backend=backend)
    assert_same_bits((h[-1], v_new[-1]), (h[0], v_new[0]))


def test_bad_offsets_fail_a_device_assertion():
    """A failed assertion ends the CUDA context, so it gets a process of its own."""
    program = (
        "import torch, deltaflux; A = torch.zeros(1, 99, 3, 16, device='cuda')\n"
        "deltaflux.solve_tril(A, torch.tensor([0, 50, 10**6], device='cuda')).sum().item()"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert process.returncode != 0
    assert "cu_seqlens must not decrease" in process.stdout + process.stderr
