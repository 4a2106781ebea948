"""Decode with drafts, and with a cache that defers its writes."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

from cases import BF16, DEVICE, FP16, FP32, FP64, PER_TOKEN, TOLERANCE, Case, assert_same_bits, decode_inputs, to, zeros
from deltaflux import DecodeCache, Drafts, Slots, commit_drafts, decode_gated_delta_rule, reference
from deltaflux.bench.accuracy import relative_error
from deltaflux.bench.inputs import Shape, make_decode_inputs
from deltaflux.bench.jobs import JOBS
from deltaflux.ops.delta_rule.log import PERIOD
from drafting import TREES, backend, exact_steps, indices, offsets_of  # noqa: F401

# ruff: noqa: F811

SMALL = Case(raw=True, **({"key_heads": 2, "heads": 4} if DEVICE.type == "cuda" else {"values": 12}))
each_layout = pytest.mark.parametrize("case", [SMALL, replace(SMALL, state_v_first=True)], ids=["k-first", "v-first"])
each_kind = pytest.mark.parametrize(
    ("case", "parents"), [(SMALL, None), (replace(SMALL, state_v_first=True), TREES)], ids=["chains", "v-first-trees"]
)


class Server:
    """A pool, and in float64 what each of its slots should hold."""

    def __init__(self, backend, case=SMALL, slots=4, drafts=None, relayout=lambda pool: pool):
        self.backend, self.case, self.seed = backend, case, 0
        self.pool = relayout(decode_inputs(replace(case, tokens=0), [0], slots)["state"])
        self.exact, self.steps = self.pool.cpu().double().clone(), {}
        make = partial(DecodeCache, self.pool, case.key_heads, case.dtype, state_v_first=case.state_v_first)
        self.state = self.pool if drafts is None else make(drafts=drafts)

    def inputs(self, lengths):
        """Packed with a spare row, or for a tuple dense."""
        self.seed += 1
        if isinstance(lengths, tuple):
            case = replace(self.case, batch=len(lengths), tokens=lengths[0])
        else:
            case = replace(self.case, tokens=sum(lengths) + 1, offsets=offsets_of(lengths))
        inputs = case.inputs(seed=self.seed)
        del inputs["initial_state"], inputs["output_final_state"]
        return inputs | {"out": torch.full_like(inputs["v"], torch.nan)}

    def step(self, slots, lengths, drafts=None, starts=None, inputs=None, decode=decode_gated_delta_rule, **routes):
        """Check one call, and keep the exact state after each of its tokens. Padding gets NaN for inputs."""
        inputs, offsets = inputs or self.inputs(lengths), offsets_of(lengths)
        live = [slot > routes.get("padding", -1) for slot in slots]
        for n in (n for n in range(len(slots)) if not live[n]):
            for name in PER_TOKEN:
                inputs[name].flatten(0, 1)[offsets[n] : offsets[n + 1]] = torch.nan
        plain = {name: x for name, x in to("cpu", inputs).items() if name not in ("out", "cu_seqlens")}

        def advance(state, token):
            row = {name: plain[name].flatten(0, 1)[None, token, None] for name in PER_TOKEN}
            o, final = reference.gated_delta_rule(**plain | row, initial_state=state[None], output_final_state=True)
            return o[0, 0], final[0]

        expected = torch.zeros_like(plain["v"], dtype=FP64)
        for n, slot in ((n, slot) for n, slot in enumerate(slots) if live[n]):
            if "fresh" in routes and routes["fresh"][n]:
                self.exact[slot] = 0
            parents = None if drafts is None or drafts.parents is None else drafts.parents[n].tolist()
            start = self.exact[slot if starts is None else starts[n]].clone()
            outputs, self.steps[slot] = exact_steps(advance, start, offsets[n], lengths[n], parents)
            for t, o in enumerate(outputs):
                expected.flatten(0, 1)[offsets[n] + t] = o
            self.exact[slot] = self.steps[slot][-1] if drafts is None else self.exact[slot]
        self.slots = Slots(indices(slots), **routes)
        o = decode(**inputs, state=self.state, state_indices=self.slots, drafts=drafts, backend=self.backend)
        assert relative_error(o.cpu(), expected, 2) <= TOLERANCE[o.dtype]
        assert not o.cpu()[expected == 0].any()
        return o

    def commit(self, accepted, drafts=None):
        if drafts is None:
            self.state.commit(indices(accepted), self.slots, backend=self.backend)
        else:
            commit_drafts(self.pool, indices(accepted), drafts, state_indices=self.slots, backend=self.backend)
        for slot, count in zip(self.slots.read.tolist(), accepted, strict=True):
            if slot > self.slots.padding:
                self.exact[slot] = self.steps[slot][count]

    def assert_states(self, slots=None):
        pool = self.state.flush(indices(slots), backend=self.backend) if self.state is not self.pool else self.pool
        tolerance, chosen = (
            TOLERANCE[FP32 if pool.dtype == FP64 != self.case.dtype else pool.dtype],
            slots or slice(None),
        )
        assert pool is self.pool
        assert relative_error(pool.cpu()[chosen], self.exact[chosen], 0) <= tolerance


@each_layout
def test_deferred_steps_follow_the_recurrence(backend, case):
    server = Server(backend, case, drafts=5)
    before = server.pool.clone()
    for step in range(PERIOD + 3):
        server.step([3, 1], [1, int(step != 2)])
        if step == 4:
            server.assert_states([1, 1])
            if backend == "triton":
                assert_same_bits(server.pool[3], before[3])
    server.assert_states()
    assert_same_bits(server.pool[::2], before[::2])


@each_kind
def test_rounds_of_drafts_through_a_cache(backend, case, parents):
    server, drafts = Server(backend, case, drafts=5), Drafts(indices(parents and parents[:3]))
    rounds = [([5, 5, 5], [5, 4, 9]), ([5, 2, 0], [4, 0, 1]), ([4, 5, 1], [4, 5, 1]), ([5, 0, 0], [5, 0, 0])]
    for number, (lengths, accepted) in enumerate(rounds * (1 if backend == "triton" and DEVICE.type == "cpu" else 4)):
        server.step([2, 1, 0], lengths, drafts, padding=0)
        if number == 2:
            server.assert_states([1])
        server.commit(accepted)
    server.step([1, 2], [1, 1])
    server.assert_states()


@pytest.mark.parametrize("then", [None, Drafts()], ids=["step", "drafts"])
def test_the_next_call_drops_uncommitted_drafts(backend, then):
    server = Server(backend, drafts=5)
    server.step([1], [2], Drafts())
    server.step([1], [1], then)
    server.assert_states()


def test_a_rejected_nan_leaves_no_trace(backend):
    server, drafts = Server(backend, drafts=5), Drafts(indices(TREES[:1]))
    inputs = server.inputs([5])
    server.step([1], [5], drafts, inputs=inputs)
    for name in PER_TOKEN:
        inputs[name][:, 1::2] = torch.nan
    decode_gated_delta_rule(**inputs, state=server.state, state_indices=server.slots, drafts=drafts, backend=backend)
    server.commit([5])
    server.step([1], [1])
    server.assert_states()


@each_kind
def test_each_step_in_its_own_slot(backend, case, parents):
    """The first column is the sequence's own slot, and slot 0 is padding."""
    server, table = Server(backend, case, slots=12), [[3, 1, 4, 11, 5], [9, 2, 6, 0, 8], [0] * 5]
    for lengths, resume in (([5, 5, 5], [0, 0, 1]), ([2, 4, 0], [5, 2, 1]), ([3, 1, 0], [1, 3, 1])):
        drafts = Drafts(indices(parents and parents[:3]), indices(table), resume=indices(resume))
        starts = [row[max(count - 1, 0)] for row, count in zip(table, resume, strict=True)]
        server.step([3, 9, 0], lengths, drafts, starts, padding=0)
        for row in table[:2]:
            for slot, state in zip(row, server.steps[row[0]][1:], strict=False):
                server.exact[slot] = state if slot else server.exact[slot]
        server.assert_states()
    server.commit([3, 1, 7], drafts)
    server.assert_states()


@each_layout
def test_steps_in_a_buffer_leave_the_pool_alone_until_committed(backend, case):
    server = Server(backend, case)
    before, buffer = server.pool.clone(), torch.full((15, *server.pool.shape[1:]), torch.nan, device=DEVICE)
    buffer = buffer.mT.contiguous().mT if case.state_v_first else buffer
    drafts = Drafts(indices(TREES[:3]), torch.arange(15, device=DEVICE).view(3, 5), buffer)
    server.step([2, -1, 0], [4, 1, 2], drafts)
    assert_same_bits(server.pool, before)
    assert buffer.flatten(1).isfinite().all(1).nonzero().flatten().tolist() == [0, 1, 2, 3, 10, 11]
    server.commit([4, 9, 0], drafts)
    assert_same_bits((server.pool[2], server.pool[:2]), (buffer[3], before[:2]))
    server.assert_states()


def test_a_trees_output_may_overwrite_v(backend):
    server = Server(backend)
    inputs = server.inputs([5])
    server.step([1], [5], Drafts(indices(TREES[:1])), inputs=inputs | {"out": inputs["v"][:]})


def test_drafts_with_nowhere_to_go_only_give_outputs(backend):
    server = Server(backend)
    server.step([2, 0], [3, 1], Drafts())
    server.assert_states()


@pytest.mark.parametrize("kind", ["step", "cache", "buffer"])
def test_a_reused_slot_starts_from_zeros(backend, kind):
    server = Server(backend, drafts=None if kind == "buffer" else 5)
    server.step([1, 2, 3], [1, 1, 1])
    server.pool[1:3] = torch.nan
    buffer = Drafts(None, torch.arange(6, device=DEVICE).view(3, 2), server.pool.new_empty(6, *server.pool.shape[1:]))
    drafts = {"step": None, "cache": Drafts(), "buffer": buffer}[kind]
    server.step([1, 2, 3], [1, 0, 1], drafts, fresh=indices([True, True, False], torch.bool))
    if drafts is not None:
        server.commit([1, 0, 1], buffer if kind == "buffer" else None)
    server.assert_states()


POOLS = {
    "padded-slots": lambda pool: torch.nn.functional.pad(pool.flatten(1), (1, 2))[:, 1:-2].view(pool.shape),
    "bfloat16": lambda pool: pool.bfloat16(),
}
SIZES = [(5, 7, FP32, False), (5, 7, FP16, True)]
SIZES += [pytest.param(*x, marks=pytest.mark.gpu) for x in ((96, 192, BF16, False), (256, 100, FP32, True))]


def _a_round_and_a_step(server):
    server.step([1], (3,), Drafts(indices([[-1, 0, 0]])))
    server.commit([3])
    server.step([1], (1,))
    server.assert_states()


@pytest.mark.parametrize(("keys", "values", "dtype", "state_v_first"), SIZES, ids=str)
def test_head_sizes_and_dtypes(backend, keys, values, dtype, state_v_first):
    case = Case(key_heads=2, heads=6, keys=keys, values=values, dtype=dtype, state_v_first=state_v_first)
    _a_round_and_a_step(Server(backend, case, drafts=3))


@pytest.mark.parametrize("pool", POOLS)
def test_pools(backend, pool):
    _a_round_and_a_step(Server(backend, drafts=3, relayout=POOLS[pool]))


def test_float64():
    _a_round_and_a_step(Server(None, replace(SMALL, dtype=FP64), drafts=3))


def test_a_reset_and_slow_decay_survive_the_log(backend):
    server = Server(backend, Case(heads=1, keys=4, values=4, dtype=FP32), slots=1, drafts=4)
    for number in range(30 if backend == "triton" and DEVICE.type == "cpu" else 300):
        inputs = server.inputs((4,))
        inputs["g"].fill_(-0.001)[0, 1] = -torch.inf if number == 0 else -0.001
        inputs["beta"] *= number == 0
        server.step([0], [4], Drafts(), inputs=inputs)
        server.commit([4])
    server.assert_states()


def test_the_most_drafts(backend):
    server, parents = Server(backend, Case(heads=1, keys=8, values=8), drafts=64), [[-1, *range(61), 3, 60]]
    server.step([0], [64], Drafts(indices(parents)))
    server.commit([64])
    server.step([0], [1])
    server.assert_states()


@pytest.mark.parametrize("lengths", [[], [0, 0]], ids=["no-rows", "no-tokens"])
def test_nothing_to_do(backend, lengths):
    server = Server(backend, drafts=5)
    inputs = decode_inputs(replace(SMALL, batch=len(lengths), tokens=0 if lengths else 1))
    server.step([0, 1][: len(lengths)], lengths, Drafts(), inputs={x: inputs[x] for x in inputs if x != "state"})
    server.commit(lengths)
    server.assert_states()


def test_a_sequence_has_the_same_bits_at_every_place_in_a_batch(backend):
    batch, results = 8 if DEVICE.type == "cuda" else 2, []
    alone = Server(backend).inputs((3,))
    for size, place in ((1, 0), *((batch, place) for place in range(batch))):
        server = Server(backend, slots=batch, drafts=4)
        inputs, slots = server.inputs((3,) * size), indices([(n - place) % size for n in range(size)])
        inputs |= {name: alone[name] for name in ("A_log", "dt_bias")} | {"state": server.state, "out": None}
        for name in PER_TOKEN:
            inputs[name][place] = alone[name][0]
        decode = partial(decode_gated_delta_rule, state_indices=slots, batch_invariant=True, backend=backend)
        first = decode(**inputs, drafts=Drafts())
        server.state.commit(indices([2] * size), slots, backend=backend)
        second = decode(**inputs | {name: inputs[name][:, 2:] for name in PER_TOKEN})
        results.append((first[place], second[place], server.state.flush(backend=backend)[0]))
        assert_same_bits(results[-1], results[0])


def test_compiled_equals_eager(compile_fully):
    def round(inputs, cache, pool, slots, drafts, accepted):
        inputs = inputs | {"state_indices": slots, "out": None}
        outputs = [decode_gated_delta_rule(**inputs, state=cache, drafts=Drafts(drafts.parents))]
        cache.commit(accepted, slots)
        step = inputs | {name: inputs[name][:, :1] for name in PER_TOKEN}
        outputs += [decode_gated_delta_rule(**step, state=cache), cache.flush(slots) + 1]
        outputs += [decode_gated_delta_rule(**inputs, state=pool, drafts=drafts)]
        commit_drafts(pool, accepted, drafts, state_indices=slots)
        return outputs

    results = []
    for function in (round, compile_fully(round, dynamic=True)):
        server, pool = Server(None, drafts=5), Server(None).pool
        drafts = Drafts(
            indices(TREES[:2]), torch.arange(10, device=DEVICE).view(2, 5), pool.new_zeros(10, *pool.shape[1:])
        )
        given = (server.state, pool, Slots(indices([3, 1]), padding=0), drafts, indices([3, 2]))
        results.append([function(server.inputs((n, n)), *given) for n in (5, 3)] + [server.pool, pool, drafts.states])
    assert_same_bits(*results)


def test_autograd_learns_that_the_state_changed(backend):
    server = Server(backend, drafts=5)
    server.step([0], [1])
    loss = (torch.ones((), device=DEVICE, requires_grad=True) * server.pool).sum()
    server.assert_states()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("name", ["deferred", "verify", "verify-steps", "speculate"])
def test_benchmarks_time_a_right_result(name):
    inputs = make_decode_inputs(Shape(1, 2, (1 if name == "deferred" else 4,) * 18, 16, 8), "pool", FP32, "cpu")
    error_of = JOBS[name].checker(inputs)
    assert error_of(JOBS[name].bind(decode_gated_delta_rule, inputs)()) <= TOLERANCE[FP32]


TABLE = zeros(2, 3, dtype=torch.int64)
BAD = [
    (3, {"drafts": None}, ValueError, "one token for each sequence, got T = 3"),
    (2, {}, ValueError, "more draft tokens than its cache or the columns of drafts allow, 2, got T = 3"),
    (3, {"drafts": Drafts(slots=TABLE)}, ValueError, "a cache keeps its own drafts"),
    (3, {"state_v_first": True}, ValueError, "the cache was made with state_v_first=False, got True"),
    (3, {name: zeros(2, 3, SMALL.heads, SMALL.keys) for name in "qk"}, ValueError, "the cache was made for k with"),
    (3, {"state_indices": Slots(TABLE[:, 0], TABLE[:, 1])}, ValueError, "state_indices.write must be None"),
    (3, {"A_log": zeros(SMALL.heads).requires_grad_()}, ValueError, "decode has no gradients"),
    (None, {"drafts": TABLE}, TypeError, "drafts must be a Drafts or None, got Tensor"),
    (None, {"drafts": Drafts(TABLE.float())}, TypeError, "drafts.parents must have dtype torch.int32 or torch.int64"),
    (None, {"drafts": Drafts(TABLE, TABLE[:, :2])}, ValueError, "drafts.slots must have shape [N, D] = [2, 3]"),
    (None, {"drafts": Drafts(TABLE.repeat(1, 22))}, ValueError, "must have 1 to 64 columns, got 66"),
    (None, {"drafts": Drafts(resume=TABLE[:, 0])}, ValueError, "need drafts.slots"),
    (None, {"drafts": Drafts(None, TABLE, zeros(6, 1))}, ValueError, "drafts.states must have shape [slots, ...]"),
]


@pytest.mark.parametrize(("width", "change", "error", "message"), BAD, ids=map(str, range(len(BAD))))
def test_bad_argument(width, change, error, message):
    server = Server(None, drafts=width)
    given = {"state": server.state, "state_indices": indices([0, 1]), "drafts": Drafts()}
    with pytest.raises(error, match=re.escape(message)):
        decode_gated_delta_rule(**server.inputs((3, 3)) | given | change)
    server.assert_states()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU fails an assertion")
def test_bad_index_values_change_nothing(backend):
    server, table = Server(backend, slots=8), [[2, 3], [4, -1]]
    for lengths, fields, message in (
        ([3, 1], (None, table), "more draft tokens"),
        ([2, 1], ([[0, 1], [0, 0]], table), "must name an earlier token"),
        ([2, 1], (None, [[2, 8], [4, 5]]), "less than the number of slots, 8"),
        ([2, 1], (None, [[2, 3], [3, 5]]), "must not repeat a slot"),
        ([2, 1], (None, [[2, 1], [4, 5]]), "another sequence's"),
        ([2, 1], (None, table, None, [3, 0]), "an accepted count must lie"),
        ([2, 1], (None, table, None, [0, 2]), "an accepted count must lie"),
    ):
        given = {"state": server.pool, "state_indices": indices([0, 1]), "drafts": Drafts(*map(indices, fields))}
        with pytest.raises(ValueError, match=message):
            decode_gated_delta_rule(**server.inputs(lengths), **given, backend=backend)
    cached = Server(backend, drafts=3)
    cached.step([0, 1], [3, 1], Drafts())
    server.slots = cached.slots
    for accepted in ([1, 2], [-1, 0], [4, 1]):
        for commit in (partial(server.commit, drafts=Drafts(None, indices(table))), cached.commit):
            with pytest.raises(ValueError, match="an accepted count must lie"):
                commit(accepted)
    with pytest.raises(ValueError, match="less than the number of slots, 4"):
        cached.assert_states([4])
    server.assert_states(), cached.assert_states()
