"""Every registered operator passes `torch.library.opcheck` on real arguments, and released ones stay callable."""

from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from calls import CALLS, SIZES, Call
from cases import BF16, assert_same_bits
from deltaflux import DecodeCache, Drafts, commit_drafts
from deltaflux.ops.causal_conv.split import causal_conv1d_split


def _speculate(state, state_indices, **tokens):
    cache, accepted = DecodeCache(state, SIZES["H"], BF16), torch.ones_like(state_indices)
    CALLS["decode"].function(**tokens, state=cache, state_indices=state_indices, drafts=Drafts())
    cache.commit(accepted, state_indices)
    commit_drafts(cache.flush(), accepted, Drafts(slots=state_indices[:, None] - 1), state_indices=state_indices)


def _stored_update(x, state, weight, bias, state_indices):
    return torch.ops.deltaflux.causal_conv1d_update(x, weight, bias, state, state_indices, "silu", None)


ALL_CALLS = CALLS | {
    "stored-update": CALLS["conv-update"]._replace(function=_stored_update),
    "conv-split": Call(partial(causal_conv1d_split, keys=8), "x=BTD weight=DW bias=D cu_seqlens=+"),
    "drafts": CALLS["decode"]._replace(function=_speculate),
}
OPERATORS = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("deltaflux::"))
pytestmark = pytest.mark.xdist_group("operators")


class Watch(TorchDispatchMode):
    """Keeps the first call of each operator."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "deltaflux":
            self.calls.setdefault(operator.name(), (operator, tree_map_only(torch.Tensor, torch.clone, arguments)))
        return operator(*arguments, **options or {})


@cache
def seen():
    """A call goes through its operator if its first tensor is of a subclass."""
    with Watch() as watch:
        for call in ALL_CALLS.values():
            for trains in (False,) if call.writes else (False, True):
                tensors = call.tensors()
                leaves = {name: torch.nn.Parameter(x, trains) for name, x in tensors.items() if x.is_floating_point()}
                results = call.function(**tensors | leaves)
                if trains:
                    sum(x.sum() for x in tree_leaves(results)).backward()
    return watch.calls


@pytest.fixture
def _same_uninitialised_memory(monkeypatch):
    """What is saved for the backward pass has gaps that nothing writes or reads."""
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)


@pytest.mark.usefixtures("_same_uninitialised_memory")
@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name):
    assert name in seen(), "no call reaches this operator: add one to calls.py"
    operator, arguments = seen()[name]
    trains = not (name.endswith("_backward") or operator._schema.is_mutable)
    leaves = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(trains and x.is_floating_point()), arguments
    )
    assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


def test_operators_that_a_saved_program_may_hold_keep_their_arguments():
    for line in Path(__file__).with_name("released_operators.txt").read_text(encoding="utf-8").splitlines():
        released = torch._C.parse_schema(line)
        operator = getattr(torch.ops.deltaflux, released.name.removeprefix("deltaflux::")).default
        assert operator._schema.is_backward_compatible_with(released), line


def test_the_stored_update_is_the_public_one():
    stored, public = (CALLS["conv-update"].tensors() for _ in range(2))
    assert_same_bits(_stored_update(**stored), CALLS["conv-update"].function(**public))
    assert_same_bits(stored, public)
