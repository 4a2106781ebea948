"""Every invalid call raises before it changes anything, even after a valid one that could be replayed."""

import re

import pytest
import torch

from calls import CALLS, SIZES
from cases import assert_same_bits
from pointwise import backend  # noqa: F401
from strategies import ON_GPU, given, st

_WRONG_KINDS = {
    "list": lambda x: x.tolist(),
    "array": lambda x: x.cpu().float().numpy(),
    "complex": lambda x: x.to(torch.complex64),
    "float-for-int": lambda x: x.long() if x.is_floating_point() else x.float(),
    "bytes": lambda x: x.to(torch.uint8),
}


def _offsets_are_bad(offsets):
    return offsets != sorted(offsets) or offsets[0] < 0 or offsets[-1] > SIZES["T"]


def _slots_are_bad(slots):
    return max(slots) >= SIZES["S"] or slots[0] == slots[1] >= 0


_BAD_VALUES = {
    "cu_seqlens": st.lists(st.integers(-3, 23) | st.integers(-(2**40), 2**40), min_size=3, max_size=3).filter(
        _offsets_are_bad
    ),
    "state_indices": st.lists(st.integers(-1, 6) | st.integers(0, 2**40), min_size=2, max_size=2).filter(
        _slots_are_bad
    ),
}


def faults(call, tensors):
    """Strategies for a change to the arguments, and a pattern that its message must match."""
    shapes, found = call.shapes(), []
    for name, x in tensors.items():
        found += [st.sampled_from([*_WRONG_KINDS.values()]).map(lambda f, n=name, x=x: ({n: f(x)}, rf"^{n}\b"))]
        if len(tensors) > 1:
            found += [st.just(({name: x.to("meta")}, "must be on")), st.just(({name: x[None]}, "must have shape"))]
        for axis, letter in enumerate(shapes[name]):
            # A size is free unless another tensor has it too.
            if letter not in "+1" and any(letter in axes for other, axes in shapes.items() if other != name):
                sizes = st.sampled_from([size for size in (0, 1, 3, x.shape[axis] + 3) if size != x.shape[axis]])
                resized = sizes.map(lambda size, x=x, axis=axis: x.index_select(axis, x.new_zeros(size).long()))
                found += [resized.map(lambda y, name=name: ({name: y}, "must have|must be positive|packed into"))]
        if name in _BAD_VALUES and not ON_GPU:  # There they fail an assertion, which ends the process.
            found += [_BAD_VALUES[name].map(lambda values, n=name: ({n: torch.tensor(values)}, n))] * 4
    return [*found, st.just(({"backend": "fastest"}, "backend must be")), st.just(({"head_first": 0}, "head_first"))]


@pytest.mark.parametrize("name", CALLS)
@given(st.data())
def test_it_raises_and_changes_nothing(backend, name, data):  # noqa: F811
    call = CALLS[name]
    tensors = call.tensors()
    try:
        call.function(**tensors, backend=backend)
    except ValueError as error:
        if not re.search("does not have it|does not take", str(error)):
            raise
        pytest.skip(str(error))
    before = {name: x.clone() for name, x in tensors.items()}
    for change, message in data.draw(st.lists(st.one_of(faults(call, tensors)), min_size=8, max_size=8)):
        with pytest.raises((TypeError, ValueError), match=message):
            call.function(**tensors | {"backend": backend} | change)
        assert_same_bits(tensors, before)
