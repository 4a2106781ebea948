"""Hypothesis's strategies for the property tests. conftest.py has the profiles that say how many examples they get."""

from itertools import accumulate
from typing import NamedTuple

import pytest
import torch

from cases import BF16, DEVICE, FP16, FP32

pytest.importorskip("hypothesis")
from hypothesis import given
from hypothesis import strategies as st

__all__ = ["given", "st"]

ON_GPU = DEVICE.type == "cuda"
seeds = st.integers(0, 2**31)
dtypes = st.sampled_from([BF16, FP16, FP32])


def each_kind(listed, free):
    """Gives a test `kinds`, a strategy for what selects a compiled kernel. A GPU takes only those listed."""
    kinds = {name: st.just(kind) for name, kind in listed.items()} if ON_GPU else {"any": free}
    return pytest.mark.parametrize("kinds", kinds.values(), ids=kinds)


def lengths(most, least=0):
    """Often short, and often next to the end of a chunk."""
    edges = [size + step for size in (16, 32, 64, 128, 256, 1024, 2048) for step in (-1, 0, 1)]
    edges = [x for x in edges if least <= x <= most] or [most]
    return st.integers(least, most) | st.sampled_from(edges) | st.integers(least, min(most, least + 12))


@st.composite
def packings(draw, most, least=0):
    """The `tokens` and `offsets` of sequences that have about `most` tokens at most, and at least `least`."""
    count = draw(st.integers(1, 4) | st.integers(1, 40 if ON_GPU else 4))
    sizes = draw(st.lists(lengths(most // count), min_size=count, max_size=count))
    sizes[draw(st.integers(0, count - 1))] += max(0, least - sum(sizes))
    before, after = (draw(st.just(0) | st.integers(0, 70)) for _ in range(2))  # Tokens in no sequence.
    offsets = tuple(accumulate(sizes, initial=before))
    return {"tokens": offsets[-1] + after, "offsets": offsets}


class Layout(NamedTuple):
    """Puts a tensor in a buffer of NaN, so that reading beside it shows."""

    order: list[int]  # Of the last five axes, innermost first, where 0 is the last.
    gaps: list[int]  # After each of them.
    step: int
    start: int

    def __call__(self, x):
        if not torch.is_tensor(x):
            return x
        strides, size = [0] * x.dim(), self.step
        for axis in (axis for axis in self.order if axis < x.dim()):
            strides[-1 - axis], size = size, size * max(1, x.shape[-1 - axis]) + self.gaps[axis]
        buffer = x.new_full((self.start + size,), torch.nan if x.is_floating_point() else 2**30)
        return buffer.as_strided(x.shape, strides, self.start).copy_(x)


_USUAL = st.just([*range(5)])
layouts = st.one_of(
    st.builds(Layout, _USUAL, st.just([0] * 5), st.just(1), st.just(0)),
    st.builds(Layout, _USUAL, st.lists(st.sampled_from([0, 16]), min_size=5, max_size=5), st.just(1), st.just(32)),
    st.builds(
        Layout,
        _USUAL | st.permutations(range(5)),
        st.lists(st.sampled_from([0, 1, 3, 8]), min_size=5, max_size=5),
        st.sampled_from([1, 1, 2]),
        st.integers(0, 9),
    ),
)


def laid_out(data, inputs):
    """The same values, with a layout drawn for each tensor."""
    return {name: data.draw(layouts, label=name)(x) if torch.is_tensor(x) else x for name, x in inputs.items()}


def with_laid_out_gradients(data, function):
    """The function, whose results get their gradients in a drawn layout."""
    layout = data.draw(layouts, label="gradients")

    def hooked(**inputs):
        results = function(**inputs)
        for x in [results] if torch.is_tensor(results) else results:
            if x is not None and x.requires_grad:
                x.register_hook(layout)
        return results

    return hooked
