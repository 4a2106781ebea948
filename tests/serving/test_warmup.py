"""That nothing compiles afterwards is checked by the engine of test_batching.py, on a GPU."""

import pytest
import torch
from pool_cases import flags, index, paged

from cases import BF16, DEVICE, assert_same_bits
from deltaflux import Checkpoints, Drafts, Slots, warmup
from deltaflux.ops import warmup as module


def test_every_call_is_made_and_nothing_changes(monkeypatch):
    (pages, pool), (conv_pages, conv_pool) = paged(6, (2, 8, 32)), paged(6, (80, 3), BF16)
    slots, drafts = Slots(index([1, 2]), index([3, 2]), flags(1, 0)), Drafts(slots=index([[4], [5]]))
    kept = Checkpoints(pool, index([64, 0]), index([0, 0]))
    given, called = (pages, conv_pages, *slots[:3], drafts.slots, *kept[1:]), set()
    before = [x.clone() for x in given]
    for name in ("prefill_gated_delta_rule", "decode_gated_delta_rule", "causal_conv1d_update", "gated_rms_norm"):

        def spy(*tensors, name=name, function=getattr(module, name), **options):  # noqa: B008
            called.add((name.split("_")[0], *(x for x in ("checkpoints", "drafts") if x in options)))
            return function(*tensors, **options)

        monkeypatch.setattr(module, name, spy)
    weights = {"conv_weight": torch.ones(80, 4, device=DEVICE), "norm_weight": torch.ones(8, device=DEVICE)}
    options = {name: x.requires_grad_() for name, x in weights.items()} | {"state_v_first": True, "backend": "torch"}
    options |= {"checkpoints": kept, "drafts": drafts, "conv_state": conv_pool, "conv_drafts": drafts}
    warmup(pool, 1, BF16, state_indices=slots, cu_seqlens=index([0, 70, 80]), **options)
    assert_same_bits(given, before)
    steps = {("prefill", "checkpoints"), ("decode", "drafts"), ("causal", "drafts")}
    assert called == steps | {step[:1] for step in steps} | {("gated",)}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"state": torch.zeros(2, 8, 32)}, ValueError, r"state must have shape \[slots, HV, K, V\]"),
        ({"key_heads": 3}, ValueError, "a multiple of the 3 heads"),
        ({"state_indices": None}, TypeError, "state_indices must be a tensor"),
        ({"conv_state": torch.zeros(1, 8, 3)}, TypeError, "conv_weight must be a tensor"),
        ({"use_l2norm": True}, TypeError, "use_l2norm"),
    ],
)
def test_bad_arguments(options, error, message):
    usual = {"state": torch.zeros(1, 2, 8, 8), "key_heads": 1, "dtype": BF16, "state_indices": torch.tensor([0])}
    with pytest.raises(error, match=message):
        warmup(**usual | options, backend="torch")
