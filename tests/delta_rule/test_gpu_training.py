"""Training at sizes, and in ways, that only a GPU has."""

import threading
from functools import partial

import pytest
import torch

from cases import BF16, DEVICE, FP16, PER_TOKEN, Case, assert_same_bits
from deltaflux import chunk_gated_delta_rule
from deltaflux.bench.inputs import Shape, make_inputs
from deltaflux.bench.jobs.delta_rule import PREFILL_SHAPES
from differentiation import assert_right_gradients, exact_gradients, gradients
from large import large

pytestmark = pytest.mark.gpu
exact_on_the_gpu = partial(exact_gradients, function=partial(chunk_gated_delta_rule, backend="torch"))


@pytest.fixture(params=["triton", pytest.param(None, id="default")])
def rule(request):
    """With the schedules that the library itself chooses."""
    return partial(chunk_gated_delta_rule, backend=request.param)


def noise_like(results):
    return [torch.randn_like(x) for x in results]


@large
def test_offsets_beyond_32_bits(rule):
    if torch.cuda.mem_get_info()[0] < 66 * 2**30:
        pytest.skip("needs 66 GiB")
    k = torch.randn(16, 17477, 64, 128, dtype=BF16, device=DEVICE)
    beta = torch.rand(16, 17477, 64, device=DEVICE)
    inputs = {"q": k, "k": k, "v": k, "g": -0.002 * beta, "beta": beta}
    rule = partial(rule, use_qk_l2norm_in_kernel=True)
    last = {name: x[-1:].clone() for name, x in gradients(rule, inputs, [k]).items()}
    assert_same_bits(last, gradients(rule, {name: x[-1:].clone() for name, x in inputs.items()}, [k[-1:].clone()]))


@large
def test_more_programs_than_a_grid_axis_holds(rule):
    inputs = make_inputs(Shape(16, 32, (1, 6) * 1025), "raw", BF16, DEVICE)
    upstream = noise_like((inputs["v"], inputs["initial_state"]))
    whole = gradients(rule, inputs, upstream)
    start = int(inputs["cu_seqlens"][1025])
    half = {name: inputs[name][:, start:] for name in PER_TOKEN}
    half |= {"initial_state": inputs["initial_state"][1025:], "cu_seqlens": inputs["cu_seqlens"][1025:] - start}
    part = gradients(rule, inputs | half, (upstream[0][:, start:], upstream[1][1025:]))
    assert_same_bits([whole[name][:, start:] for name in PER_TOKEN], [part[name] for name in PER_TOKEN])
    assert_same_bits(whole["initial_state"][1025:], part["initial_state"])


@large
@pytest.mark.parametrize(
    "shape", [PREFILL_SHAPES[3], Shape(16, 32, (4096,) * 8), Shape(2, 6, (77, 9000, 300, 4000))], ids=str
)
def test_bits_repeat_beside_a_busy_stream(rule, shape):
    inputs = make_inputs(shape, "raw", BF16, DEVICE)
    if sum(shape.lengths) < 20000:
        assert_right_gradients(rule, inputs, exact_on_the_gpu(inputs))
    upstream = noise_like((inputs["v"], inputs["initial_state"]))
    first = gradients(rule, inputs, upstream)
    load, other = torch.randn(2048, 2048, dtype=BF16, device=DEVICE), torch.cuda.Stream()
    differences = torch.zeros((), device=DEVICE)
    for repeat in range(200):
        with torch.cuda.stream(other):
            for _ in range(repeat % 8):
                load @ load
        differences += sum((x != first[name]).any() for name, x in gradients(rule, inputs, upstream).items())
    assert differences == 0


def test_graph_replay_reads_new_offsets(rule):
    inputs = make_inputs(Shape(1, 2, (2048, 2048, 0)), "raw", BF16, DEVICE)
    step = partial(gradients, rule, inputs, noise_like((inputs["v"], inputs["initial_state"])))
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    for offsets in ((0, 1, 130, 4096), (5, 3970, 3970, 4000)):
        inputs["cu_seqlens"].copy_(torch.tensor(offsets))
        graph.replay()
        assert_same_bits(result, step())
        assert_right_gradients(rule, inputs, exact_on_the_gpu(inputs))


@large
def test_rounding_does_not_build_up_over_a_long_memory(rule):
    def edit(x):
        x["g"].zero_()
        x["beta"].fill_(0.001)
        x["v"][:, 4096:] *= 1e-4

    inputs = Case(tokens=65536, heads=1, edit=edit).inputs()
    assert_right_gradients(rule, inputs, exact_on_the_gpu(inputs))


@pytest.mark.parametrize("size", [64, 100, 128])
def test_float16_at_sizes_that_compilers_have_got_wrong(size):
    inputs = Case(tokens=2048, batch=4, key_heads=8, heads=8, keys=size, values=size, dtype=FP16).inputs()
    assert_right_gradients(chunk_gated_delta_rule, inputs, exact_on_the_gpu(inputs))


def test_a_new_thread_can_replay_a_call():
    inputs, results = Case().inputs(), []
    expected = [chunk_gated_delta_rule(**inputs) for _ in range(2)][0]  # noqa: RUF015
    thread = threading.Thread(target=lambda: results.append(chunk_gated_delta_rule(**inputs)))
    thread.start()
    thread.join()
    assert_same_bits(results, [expected])
