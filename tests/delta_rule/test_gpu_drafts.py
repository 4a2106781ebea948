"""What only a GPU can show of drafts and of the cache: graphs, large pools, races, equal bits and assertions."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from test_drafts import SMALL, Server, each_layout

from cases import BF16, DEVICE, FP32, PER_TOKEN, TOLERANCE, assert_same_bits
from deltaflux import DecodeCache, Drafts, commit_drafts, decode_gated_delta_rule
from deltaflux.bench.accuracy import relative_error
from drafting import TREES, indices

pytestmark = pytest.mark.gpu
MODEL = replace(SMALL, key_heads=16, heads=32, values=128)


def _tokens(inputs, start, end):
    return inputs | {name: inputs[name][:, start:end] for name in PER_TOKEN} | {"out": None}


@each_layout
def test_a_cache_gives_the_bits_of_plain_decode(case):
    """Whatever was drafted and whenever the state was written."""
    plain, cached = Server(None, case), Server(None, case, drafts=4)
    inputs, done = plain.inputs((40,) * 4), 0
    decode = partial(decode_gated_delta_rule, batch_invariant=True)
    expected = torch.cat([decode(**_tokens(inputs, t, t + 1), state=plain.pool) for t in range(30)], 1)
    for accepted in (3, 0, 4, None, 2, 4, *[None] * 10, 1, 4, 1):
        if accepted is None:
            o = decode(**_tokens(inputs, done, done + 1), state=cached.state)
        else:
            o = decode(**_tokens(inputs, done, done + 4), state=cached.state, drafts=Drafts())[:, :accepted]
            cached.state.commit(indices([accepted] * 4))
        assert_same_bits(o, expected[:, done : done + o.shape[1]])
        done += o.shape[1]
    assert_same_bits(cached.state.flush(), plain.pool)


@pytest.mark.parametrize("state_v_first", [False, True])
def test_a_batch_that_fills_the_gpu(state_v_first):
    """Many waves of programs share each log, and slots are written on different steps."""
    case = replace(MODEL, state_v_first=state_v_first)
    plain, cached = Server(None, case, 64), Server(None, case, 64, drafts=4)
    inputs, rows = plain.inputs((4,) * 64), torch.arange(64, device=DEVICE)
    for number in range(12):
        accepted, first = (rows + number) % 5, _tokens(inputs, 0, 1)
        actual = decode_gated_delta_rule(**first, state=cached.state)
        assert relative_error(actual, decode_gated_delta_rule(**first, state=plain.pool), 0) <= TOLERANCE[BF16]
        decode_gated_delta_rule(**inputs, state=cached.state, drafts=Drafts())
        cached.state.commit(accepted)
        for t in range(4):
            slots = rows.where(t < accepted, -1)
            decode_gated_delta_rule(**_tokens(inputs, t, t + 1), state=plain.pool, state_indices=slots)
    assert relative_error(cached.state.flush(rows.repeat(2)), plain.pool, 0) <= TOLERANCE[FP32]


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_one_graph_replays_every_round(backend):
    graphed, eager = (Server(backend, drafts=5) for _ in range(2))
    inputs, graph = graphed.inputs([5, 4, 1]), torch.cuda.CUDAGraph()
    slots, parents, accepted = (indices(x).contiguous() for x in ([-1] * 3, TREES[:3], [0] * 3))

    def round(server):
        drafts = Drafts(parents)
        decode_gated_delta_rule(**inputs, state=server.state, state_indices=slots, drafts=drafts, backend=backend)
        server.state.commit(accepted, slots, backend=backend)
        server.state.flush(slots[:1], backend=backend)

    round(graphed)
    with torch.cuda.graph(graph):
        round(graphed)
    for number in range(12):
        lengths = torch.tensor([5, 4, 1]).roll(number)
        inputs["cu_seqlens"][1:] = lengths.cumsum(0)
        slots.copy_(torch.tensor([2, 0, 3 if number % 4 else -1])), accepted.copy_(lengths - number % 2)
        parents.copy_(parents.roll(1, 0))
        graph.replay()
        replayed = inputs["out"].clone()
        round(eager)
        assert_same_bits(replayed, inputs["out"])
    assert_same_bits(graphed.state.flush(), eager.state.flush())


@pytest.mark.xdist_group("large")
@pytest.mark.usefixtures("_large")
def test_slots_beyond_2_to_the_31_elements():
    server, results = Server(None, replace(MODEL, state_v_first=True), 1), []
    pool, inputs = torch.zeros(4106, 32, 128, 128, device=DEVICE), server.inputs((4,)) | {"out": None}
    cache = DecodeCache(pool, 16, BF16, drafts=4, state_v_first=True)
    for slot in (0, 4100):
        pool[slot], slots, accepted = server.pool[0], indices([slot]), indices([3])
        outputs = [decode_gated_delta_rule(**inputs, state=cache, state_indices=slots, drafts=Drafts())]
        cache.commit(accepted, slots)
        drafts = Drafts(slots=indices([[slot + 1, slot + 2, slot + 3, slot + 4]]))
        outputs += [decode_gated_delta_rule(**inputs, state=cache.flush(slots), state_indices=slots, drafts=drafts)]
        commit_drafts(pool, accepted, drafts, state_indices=slots)
        results.append((outputs, pool[slot : slot + 6].clone()))
    assert_same_bits(*results)
    assert not pool[5:4100].any()


def test_new_sizes_compile_nothing(monkeypatch):
    from deltaflux.runtime.launch import Launch

    def run(batch, tokens):
        server = Server(None, MODEL, batch, drafts=4)
        inputs = server.inputs((tokens,) * batch)
        decode_gated_delta_rule(**inputs, state=server.state, drafts=Drafts())
        server.state.commit(torch.ones(batch, dtype=torch.int64, device=DEVICE))
        decode_gated_delta_rule(**_tokens(inputs, 0, 1), state=server.state)
        server.state.flush()

    run(1, 1)
    monkeypatch.setattr(Launch, "compile", lambda self: pytest.fail("compiled again"))
    run(3, 4), run(32, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("DecodeCache(s, 1, s.dtype).commit(index([10**6]))", "an accepted count must lie"),
        ("decode_gated_delta_rule(x, x, x, g, g, s, drafts=Drafts(index([[0, 10**6]])))", "must name an earlier token"),
    ],
    ids=["count", "parent"],
)
def test_bad_indices_fail_a_device_assertion(call, message):
    """A failed assertion ends the CUDA context, so it gets a process of its own."""
    program = "import torch; from deltaflux import *; torch.set_default_device('cuda'); index = torch.tensor\n"
    program += "x, g, s = torch.ones(1, 2, 1, 4), torch.ones(1, 2, 1), torch.ones(1, 1, 4, 4)\n"
    program += f"{call}\ntorch.cuda.synchronize()"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert process.returncode != 0
    assert message in process.stdout + process.stderr
