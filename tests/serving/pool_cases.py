"""Pools as engines lay them out, and what a call on one must do."""

from itertools import pairwise

import pytest
import torch

from cases import DEVICE, PER_TOKEN, TOLERANCE, assert_same_bits, to
from deltaflux import Slots, reference
from deltaflux.bench.accuracy import result_error
from deltaflux.ops.delta_rule import backends
from deltaflux.ops.delta_rule.problem import Problem
from deltaflux.runtime.dispatch import why_unusable

BACKENDS = ["torch", "cpu", "triton", pytest.param("hopper", marks=pytest.mark.gpu)]


def require(backend, inputs=None):
    if reason := why_unusable(backend, DEVICE) or (inputs and backends.LIMITS[backend](Problem(**inputs))):
        pytest.skip(reason)


def index(values, dtype=torch.int32):
    """A column of a wider table, as engines pass it."""
    return torch.tensor([values, values], dtype=dtype, device=DEVICE).movedim(0, -1).contiguous()[..., 1]


def flags(*values):
    return torch.tensor(values, dtype=torch.bool, device=DEVICE)


def paged(slots, shape, dtype=torch.float32):
    """Random pages, and the pool that takes the middle of each."""
    size = torch.Size(shape).numel()
    pages = torch.randn(slots, size + 24, generator=torch.Generator().manual_seed(1)).to(DEVICE, dtype)
    return pages, pages[:, 8 : 8 + size].unflatten(1, shape)


def pooled(case, slots=6, dtype=torch.float32):
    """Keyword arguments for `prefill_gated_delta_rule`, and the pages of their pool."""
    inputs = case.inputs()
    pages, inputs["state"] = paged(slots, inputs.pop("initial_state").shape[1:], dtype)
    del inputs["output_final_state"]
    return inputs, pages


def spans(inputs):
    """The index of each sequence's tokens."""
    if "cu_seqlens" in inputs:
        return [(slice(1), slice(*ends)) for ends in pairwise(inputs["cu_seqlens"].tolist())]
    return [(slice(n, n + 1), slice(None)) for n in range(len(inputs["v"]))]


def alone(inputs, span, state, tokens=None):
    """Arguments of `chunk_gated_delta_rule` for the first tokens of one sequence."""
    pool_only = ("state", "state_indices", "checkpoints", "out", "cu_seqlens")
    others = {name: x for name, x in inputs.items() if name not in pool_only}
    rows = {name: inputs[name][span][:, :tokens] for name in PER_TOKEN}
    return others | rows | {"initial_state": None if state is None else state[None], "output_final_state": True}


def assert_prefills(function, inputs, pages):
    """Each sequence's output, last state and checkpoints are the reference's, and nothing else changes."""
    pool, kept, own = inputs["state"], inputs.get("checkpoints"), spans(inputs)
    slots = inputs.get("state_indices", torch.arange(len(own)))
    read, write, fresh, padding = slots if isinstance(slots, Slots) else Slots(slots)
    old_pages, old_pool, old_kept = pages.clone(), pool.clone(), kept and kept.states.clone()
    o = function(**inputs)
    assert (o.shape, o.dtype) == (inputs["v"].shape, inputs["v"].dtype)
    assert o is inputs.get("out", o)
    rest, tolerance = o.clone(), max(TOLERANCE[o.dtype], TOLERANCE[pool.dtype])
    for n, span in enumerate(own):
        source, target = int(read[n]), int((read if write is None else write)[n])
        if max(source, target) <= padding:
            continue
        start = None if source <= padding or (fresh is not None and fresh[n]) else old_pool[source]
        exact = reference.gated_delta_rule(**to("cpu", alone(inputs, span, start)))
        state = pool[target][None].cpu() if target > padding else exact[1]
        assert result_error((o[span].cpu(), state), exact) <= tolerance
        rest[span] = 0
        if target > padding:
            pool[target] = old_pool[target]
        for m, tokens in enumerate(kept.tokens[n].reshape(-1).tolist() if kept else ()):
            row = n * kept.tokens[n].numel() + m if kept.slots is None else int(kept.slots[n].reshape(-1)[m])
            if tokens > 0 and row >= 0:
                exact = reference.gated_delta_rule(**to("cpu", alone(inputs, span, start, tokens)))
                assert result_error((exact[0], kept.states[row][None].cpu()), exact) <= TOLERANCE[o.dtype]
                kept.states[row] = old_kept[row]
    assert not rest.any()
    assert_same_bits(pages.nan_to_num(), old_pages.nan_to_num())
    if kept:
        assert_same_bits(kept.states.nan_to_num(), old_kept.nan_to_num())
