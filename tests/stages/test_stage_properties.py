"""Drawn calls of the stages."""

from dataclasses import replace

import pytest
from stage_cases import RAGGED, RESULTS, SHORT, assert_stage_right, poison_results, prepare  # noqa: F401

from cases import DEVICE, FP32, Case
from deltaflux.runtime.dispatch import why_unusable
from strategies import ON_GPU, dtypes, each_kind, given, laid_out, lengths, packings, seeds, st

sizes = st.integers(12, 72)


@pytest.mark.usefixtures("poison_results")
@pytest.mark.parametrize("backend", ["torch", "triton", "hopper"])
@each_kind(
    {"dense": SHORT, "ragged": RAGGED, "ragged-fp32": replace(RAGGED, dtype=FP32)},
    st.builds(
        Case, offsets=st.sampled_from([None, (0,)]), heads=st.integers(1, 2), keys=sizes, values=sizes, dtype=dtypes
    ),
)
@given(st.data())
def test_each_stage(backend, kinds, data):
    if reason := why_unusable(backend, DEVICE):
        pytest.skip(reason)
    case, most = data.draw(kinds, label="kind"), 700 if ON_GPU else 140
    dense = st.fixed_dictionaries({"batch": st.integers(1, 2), "tokens": lengths(most // 2)})
    rows = data.draw(dense if case.offsets is None else packings(most), label="rows")
    x = laid_out(data, prepare(replace(case, **rows), seed=data.draw(seeds, label="seed")))
    for stage in ["chunk_fwd_h"] if backend == "hopper" else RESULTS:
        assert_stage_right(stage, x, backend)
