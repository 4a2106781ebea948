"""`causal_conv1d_update` as an engine calls it: packed, with routes through a pool, and with drafts."""

import pytest
import torch

from cases import DEVICE, FP64, assert_same_bits
from deltaflux import Drafts, Slots, causal_conv1d_update, commit_drafts
from deltaflux.ops.causal_conv.reference import causal_conv1d as definition
from drafting import TREES, backend, exact_steps, indices, offsets_of  # noqa: F401
from pointwise import assert_rounded
from test_causal_conv import LAYOUTS, make

# ruff: noqa: F811

CHANNELS = 2056 if DEVICE.type == "cuda" else 24
POOLS = {"columns": (4, torch.clone), "three-columns": (3, torch.clone), "channels": (3, LAYOUTS["transposed"])}


def new_pool(kind, slots):
    history, relayout = POOLS[kind]
    return relayout(make(batch=slots, channels=CHANNELS, history=history, seed=1)["initial_state"])


def check_update(update, pool, lengths, slots, starts, drafts=None):
    """`starts` has each sequence's slot, -1 for zeros, or None for padding. Returns its states, token by token."""
    inputs, offsets = make(tokens=sum(lengths) + 1, channels=CHANNELS), offsets_of(lengths)
    x, weight, bias = inputs["x"][0], inputs["weight"], inputs["bias"]

    def advance(state, token):
        options = {"activation": "silu", "initial_state": state[None], "output_final_state": True}
        y, final = definition(x[None, token, None], weight, bias, **options)
        return y[0, 0], final[0]

    expected, states = torch.zeros_like(x, dtype=FP64), []
    for n, start in enumerate(starts):
        if start is None:
            x[offsets[n] : offsets[n + 1]] = torch.nan
        first = pool[start].double() if start not in (None, -1) else torch.zeros_like(pool[0], dtype=FP64)
        parents = None if drafts is None or drafts.parents is None else drafts.parents[n].tolist()
        outputs, steps = exact_steps(advance, first, offsets[n], 0 if start is None else lengths[n], parents)
        states.append([state.to(pool.dtype) for state in steps])
        for t, y in enumerate(outputs):
            expected[offsets[n] + t] = y
    options = {"activation": "silu", "state_indices": slots, "cu_seqlens": indices(offsets), "drafts": drafts}
    assert_rounded([update(x, pool, weight, bias, **options)], [expected])
    return states


@pytest.fixture
def update(backend):
    return lambda *tensors, **options: causal_conv1d_update(*tensors, **options, backend=backend)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("lengths", [[1, 0, 1, 1, 0, 1], [35, 0, 2, 20, 0, 1]], ids=["decode", "prefill"])
def test_routes(update, pool, lengths):
    pool = new_pool(pool, 8)
    pool[2] = torch.nan
    expected, fresh = pool.clone(), indices([False, False, True, False, False, False], torch.bool)
    slots = Slots(indices([1, 1, 2, 0, 0, 3]), indices([4, 5, 2, 0, 6, 0]), fresh, padding=0)
    states = check_update(update, pool, lengths, slots, [1, 1, -1, None, -1, 3])
    for n, slot in ((0, 4), (1, 5), (2, 2), (4, 6)):
        expected[slot] = states[n][-1]
    assert_same_bits(pool, expected)


@pytest.mark.parametrize(("pool", "parents"), [*zip(POOLS, (None, TREES, TREES), strict=True)], ids=POOLS)
def test_drafts_roll_back(update, backend, pool, parents):
    pool, buffer, slots = new_pool(pool, 4), new_pool(pool, 20), indices([3, 0, -1, 1])
    drafts = Drafts(indices(parents), torch.arange(20, device=DEVICE).view(4, 5), buffer)
    expected = pool.clone()
    states = check_update(update, pool, [5, 5, 2, 1], slots, [3, 0, None, 1], drafts)
    assert_same_bits(pool, expected)
    commit_drafts(pool, indices([5, 2, 9, 0]), drafts, state_indices=slots, backend=backend)
    expected[3], expected[0] = states[0][5], states[1][2]
    assert_same_bits(pool, expected)


def test_drafts_resume_from_their_own_slots(update):
    pool, table = new_pool("channels", 11), [[3, 1, 4, 10, 5], [9, 2, 6, 7, 8]]
    expected = pool.clone()
    for lengths, resume in (([5, 4], [0, 0]), ([2, 5], [5, 1])):
        drafts = Drafts(indices(TREES[:2]), indices(table), resume=indices(resume))
        starts = [row[max(count - 1, 0)] for row, count in zip(table, resume, strict=True)]
        for row, steps in zip(table, check_update(update, pool, lengths, indices([3, 9]), starts, drafts), strict=True):
            expected[row[: len(steps) - 1]] = torch.stack(steps[1:])
        assert_same_bits(pool, expected)


def test_compiled_drafts(compile_fully):
    results, drafts = [], Drafts(indices([[0, 0, 0]] * 2), indices([[2, 3, 4], [5, 6, 7]]))
    for function in (causal_conv1d_update, compile_fully(causal_conv1d_update)):
        pool = new_pool("columns", 8)
        results.append((check_update(function, pool, [3, 2], indices([0, 1]), [0, 1], drafts), pool))
    assert_same_bits(*results)
