"""Drawn calls of the state-space scan."""

from functools import partial

import torch
from ssm_cases import assert_right, assert_right_with_gradients, make

from cases import BF16, FP32
from deltaflux import ssm_scan
from pointwise import backend  # noqa: F401
from strategies import ON_GPU, dtypes, each_kind, given, laid_out, lengths, seeds, st, with_laid_out_gradients

sizes = st.integers(3, 40)
any_kind = each_kind(
    {
        "small": {"D": 5, "N": 7, "P": 3, "dtype": FP32},
        "64": {"D": 64, "N": 64, "P": 64, "dtype": FP32},
        "128-bf16": {"D": 128, "N": 128, "P": 128, "dtype": BF16},
    },
    st.fixed_dictionaries({"D": sizes, "N": sizes, "P": sizes, "dtype": dtypes}),
)


def draw_inputs(data, kinds):
    choices = {
        "batch": st.integers(1, 20 if ON_GPU else 3),
        "tokens": lengths(700 if ON_GPU else 100),
        "kind": st.sampled_from(["tridiagonal", "dense", "periodic", "defective", "rotating", "zero"]),
        "delta_t": st.sampled_from([0.1, 1e-3, 0.5]),
        "seed": seeds,
    }
    return make(**data.draw(kinds, label="kind"), **data.draw(st.fixed_dictionaries(choices)))


@any_kind
@given(st.data())
def test_results_and_gradients(backend, kinds, data):  # noqa: F811
    scan = with_laid_out_gradients(data, partial(ssm_scan, backend=backend))
    assert_right_with_gradients(scan, laid_out(data, draw_inputs(data, kinds)))


@any_kind
@given(st.data())
def test_splitting_anywhere_changes_nothing(backend, kinds, data):  # noqa: F811
    inputs = draw_inputs(data, kinds)
    cuts = data.draw(st.lists(lengths(inputs["u"].shape[1]), min_size=1, max_size=3).map(sorted), label="cuts")
    state, outputs = inputs["initial_state"], []
    for u in inputs["u"].tensor_split(cuts, 1):
        y, state = ssm_scan(**inputs | {"u": u, "initial_state": state}, backend=backend)
        outputs.append(y)
    assert_right((torch.cat(outputs, 1), state), inputs)
