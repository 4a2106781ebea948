"""Inputs for the stages, made from the rule's cases, and the comparison with float64."""

import inspect

import pytest
import torch

import deltaflux
from cases import FP32, FP64, TOLERANCE, Case, to
from deltaflux.bench.accuracy import relative_error
from deltaflux.ops.stages import problems, reference

STAGES = ("chunk_kkt", "solve_tril", "chunk_w_u", "chunk_fwd_h", "chunk_fwd_o")
RESULTS = {
    "chunk_cumsum": ("G",),
    "chunk_kkt": ("A",),
    "solve_tril": ("A_inv",),
    "chunk_w_u": ("w", "u"),
    "chunk_fwd_h": ("h", "v_new", "final_state"),
    "chunk_fwd_o": ("o",),
}
DTYPE_OF = {"w": "k", "u": "v", "h": "k", "v_new": "v", "o": "v"}

# Most cases share these sizes, and so their compiled kernels.
SHORT = Case(tokens=70)
DENSE = Case(tokens=70, batch=2)
RAGGED = Case(tokens=135, offsets=(3, 3, 4, 68, 68, 133))


@pytest.fixture
def poison_results(monkeypatch):
    """Results start as NaN, so that an element a kernel fails to write cannot pass."""
    for problem in problems.Problem.__args__:

        def poisoned(self, allocate=problem.new_outputs):
            return tuple(x if x is None else x.fill_(torch.nan) for x in allocate(self))

        monkeypatch.setattr(problem, "new_outputs", poisoned)


def arguments(stage, x):
    return {name: x[name] for name in inspect.signature(getattr(reference, stage)).parameters if name in x}


def call(stage, x, backend=None):
    """A stage's results by name, from the entries of x that it takes. The back end "exact" is the reference."""
    if backend == "exact":
        results = getattr(reference, stage)(**arguments(stage, x))
    else:
        results = getattr(deltaflux, stage)(**arguments(stage, x), backend=backend)
    return dict(zip(RESULTS[stage], [results] if torch.is_tensor(results) else results, strict=False))


def dtype_of(name, x):
    return x[DTYPE_OF[name]].dtype if name in DTYPE_OF else FP64 if x["k"].dtype == FP64 else FP32


def prepare(case, **options):
    """The inputs of every stage: exact results of the stages before it, rounded to their dtypes."""
    x = case.inputs("cpu", **options)
    for stage in RESULTS:
        x |= {name: result.to(dtype_of(name, x)) for name, result in call(stage, x, "exact").items()}
    return to("cuda" if torch.cuda.is_available() else "cpu", x)


def chain(x, backend):
    """The output and final state of the rule. Only `chunk_fwd_h` has a `hopper` kernel, and G needs none."""
    for stage in RESULTS:
        x = x | call(stage, x, backend_of(stage, backend))
    return x["o"], x["final_state"]


def backend_of(stage, backend):
    if stage == "chunk_cumsum" and backend != "exact":
        return None
    return "triton" if backend == "hopper" and stage != "chunk_fwd_h" else backend


def assert_stage_right(stage, x, backend, tolerance=None):
    actual, exact = call(stage, x, backend_of(stage, backend)), call(stage, to("cpu", x), "exact")
    assert actual.keys() == exact.keys()
    for name, result in actual.items():
        assert (result.shape, result.dtype, result.is_contiguous()) == (exact[name].shape, dtype_of(name, x), True)
        limit = TOLERANCE[result.dtype] if stage == "solve_tril" else max(TOLERANCE[x[name].dtype] for name in "kv")
        assert relative_error(result.cpu(), exact[name], 1 if name == "final_state" else 2) <= (tolerance or limit), (
            name
        )
    return actual
