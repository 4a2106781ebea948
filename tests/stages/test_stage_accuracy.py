"""Each stage against float64, and the chain of them against the rule."""

from dataclasses import replace

import pytest
import torch
from stage_cases import DENSE, RAGGED, RESULTS, SHORT, STAGES, assert_stage_right, chain, poison_results, prepare  # noqa: F401
from torch.nn.functional import normalize

from cases import BF16, DEVICE, FP16, FP32, FP64, PER_TOKEN, TOLERANCE, Case, assert_right
from deltaflux import chunk_gated_delta_rule, solve_tril
from deltaflux.bench.accuracy import relative_error, result_error
from deltaflux.ops.stages import reference
from deltaflux.runtime.dispatch import why_unusable

pytestmark = pytest.mark.usefixtures("poison_results")


def _gate(value, tokens):
    return lambda x: x["g"][:, tokens].fill_(value)


def _nan_outside(x):
    for name in PER_TOKEN:
        x[name][:, :3] = x[name][:, 133:] = torch.nan


def _no_states(x):
    x.update(initial_state=None, output_final_state=False)


CASES = {
    **{f"{tokens}-tokens": replace(SHORT, tokens=tokens) for tokens in (0, 1, 63, 64, 65, 400)},
    "dense": DENSE,
    "empty-batch": replace(DENSE, batch=0),
    "no-sequences": replace(RAGGED, offsets=(0,)),
    "only-an-empty-sequence": Case(tokens=0, offsets=(0, 0)),
    "empty-sequence-and-spare-rows": Case(tokens=5, offsets=(3, 3)),
    "spare-chunks": Case(tokens=330, offsets=(140, 150, 160)),
    "reset-and-scale": replace(SHORT, edit=lambda x: (x.update(scale=-1.7), _gate(-torch.inf, 30)(x))),
    "strong-decay": replace(SHORT, edit=_gate(-28, slice(None))),
    "ragged": replace(RAGGED, edit=_nan_outside),
    "ragged-fp16": replace(RAGGED, dtype=FP16, edit=_nan_outside),
    "ragged-fp32": replace(RAGGED, dtype=FP32, edit=_nan_outside),
    "no-states-100x100-fp32": Case(130, heads=1, keys=100, values=100, dtype=FP32, edit=_no_states),
    "groups-of-three-5x7": Case(tokens=40, key_heads=2, heads=6, keys=5, values=7),
    "256x40": Case(tokens=70, heads=1, keys=256, values=40),
}
# The interpreter is slow, and the other cases take the same paths.
ON_A_GPU_ONLY = {"63-tokens", "65-tokens", "400-tokens", "ragged-fp16", "ragged-fp32", "spare-chunks"}


@pytest.mark.parametrize("case", CASES)
def test_each_stage(portable_backend, case):
    if case in ON_A_GPU_ONLY and portable_backend == "triton" and DEVICE.type == "cpu":
        pytest.skip("needs a GPU")
    x = prepare(CASES[case])
    for stage in RESULTS:
        assert_stage_right(stage, x, portable_backend)


def test_entries_of_h_that_no_chunk_uses_are_zero(portable_backend):
    h = assert_stage_right("chunk_fwd_h", prepare(CASES["spare-chunks"]), portable_backend)["h"]
    assert h[0].flatten(1).any(1).tolist() == [False, False, True, True, False, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case.keys in (100, 128)])
def test_states_on_hopper(case):
    if reason := why_unusable("hopper", DEVICE):
        pytest.skip(reason)
    assert_stage_right("chunk_fwd_h", prepare(CASES[case]), "hopper")


@pytest.mark.parametrize("case", [DENSE, RAGGED], ids=["dense", "ragged"])
def test_float64(case):
    x = prepare(replace(case, dtype=FP64))
    for stage in RESULTS:
        if stage != "solve_tril":
            assert_stage_right(stage, x, None)
    arguments = x["A"], x.get("cu_seqlens")
    assert relative_error(solve_tril(*arguments, output_dtype=None), reference.solve_tril(*arguments), 2) <= 1e-12


@pytest.mark.parametrize("case", ["reset-and-scale", "ragged-fp32"])
def test_the_chain_is_the_rule(portable_backend, case):
    inputs = CASES[case].inputs()
    result = chain(inputs, portable_backend)
    assert_right(result, inputs)
    assert result_error(result, [x.double() for x in chunk_gated_delta_rule(**inputs)]) <= TOLERANCE[result[0].dtype]


def test_gates_down_to_minus_1e5(portable_backend):
    x = prepare(replace(RAGGED, dtype=FP32))
    x["G"][:, 30:68] -= 1e5
    x["G"][:, 68:132] = torch.linspace(-1e3, -1e5, 64, device=DEVICE)[:, None]
    for stage in ("chunk_kkt", "chunk_w_u", "chunk_fwd_h", "chunk_fwd_o"):
        assert_stage_right(stage, x, portable_backend)


def test_float16_with_large_values_in_between(portable_backend):
    x = prepare(replace(RAGGED, dtype=FP16))
    x |= {"q": x["q"] * 5e4, "k": x["k"] * 30, "scale": 1e-4, "beta": x["beta"] * 1e5, "v": x["v"] * 1e-2}
    assert_stage_right("chunk_fwd_o", x, portable_backend)
    assert_stage_right("chunk_w_u", x | {"k": x["k"] * 1e-3}, portable_backend)


def test_mixed_dtypes(portable_backend):
    x = prepare(Case(tokens=70, heads=1, keys=32, values=24))
    x |= {name: x[name].float() for name in ("v", "u", "v_new")}
    x |= {"beta": x["beta"].half(), "G": x["G"].bfloat16(), "initial_state": x["initial_state"].bfloat16()}
    for stage in STAGES:
        assert_stage_right(stage, x, portable_backend)


def _above_diagonal(A, offsets):
    """Where A is on or above its chunk's diagonal."""
    token = torch.arange(A.shape[1], device=DEVICE)
    start = 0 if offsets is None else offsets[(torch.searchsorted(offsets, token, right=True) - 1).clamp(min=0)]
    return ((token - start) % A.shape[3])[:, None, None] <= torch.arange(A.shape[3], device=DEVICE)


@pytest.mark.parametrize("size", [16, 32, 64])
@pytest.mark.parametrize(
    ("batch", "offsets", "dtype", "output_dtype"),
    [(2, None, FP32, FP32), (1, (1, 2, 2, -2), BF16, None)],
    ids=["dense", "packed"],
)
def test_solve_ignores_and_clears_the_upper_triangle(portable_backend, size, batch, offsets, dtype, output_dtype):
    A = (torch.randn(batch, size + 5, 3, size, generator=torch.Generator().manual_seed(0)) / 8).to(DEVICE, dtype)
    offsets = offsets and torch.tensor(offsets, device=DEVICE, dtype=torch.int32) % A.shape[1]
    upper = _above_diagonal(A, offsets)
    inverse = solve_tril(A.masked_fill(upper, torch.nan), offsets, output_dtype, backend=portable_backend)
    exact = reference.solve_tril(A, offsets)
    assert inverse.dtype == dtype
    assert relative_error(inverse, exact, 2) <= TOLERANCE[dtype]
    assert torch.equal(inverse.masked_select(upper).double(), exact.masked_select(upper))


@pytest.mark.parametrize("beta", [0.835, 1.0, 1.9])
@pytest.mark.parametrize("noise", [0.0, 0.1], ids=["repeated", "cosine-0.99"])
def test_solve_with_similar_keys(portable_backend, noise, beta):
    def edit(x):
        x["k"] = normalize(x["k"][:, :1] + noise * x["k"], dim=-1)
        x["g"].fill_(-0.001), x["beta"].fill_(beta)

    x = prepare(Case(tokens=64, key_heads=2, keys=128, values=8, dtype=FP32, edit=edit))
    assert_stage_right("solve_tril", x, portable_backend)
