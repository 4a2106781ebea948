"""`torch.compile`, export, and tensors with no data."""

from dataclasses import replace

import pytest
import torch

from cases import FP32, RAGGED, Case, assert_same_bits
from deltaflux import chunk_gated_delta_rule
from deltaflux.ops.delta_rule.problem import PLAIN_FIELDS, Problem


@pytest.mark.parametrize("final_state", [True, False])
def test_compiled_equals_eager(backend, compile_fully, final_state):
    inputs = Case(tokens=70, offsets=(0, 3, 70), raw=True).inputs() | {
        "backend": backend,
        "output_final_state": final_state,
    }
    assert_same_bits(compile_fully(chunk_gated_delta_rule)(**inputs), chunk_gated_delta_rule(**inputs))


@pytest.mark.parametrize(
    "cases",
    [
        [Case(tokens=70, batch=3), Case(tokens=19, batch=5)],
        [Case(tokens=70, offsets=(0, 9, 30, 70)), Case(tokens=19, offsets=(0, 1, 2, 3, 4, 19))],
    ],
    ids=["dense", "packed"],
)
def test_one_graph_serves_every_size(compile_fully, cases):
    compiled = compile_fully(chunk_gated_delta_rule, dynamic=True)
    compiled(**cases[0].inputs())
    inputs = cases[1].inputs()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(compiled(**inputs), chunk_gated_delta_rule(**inputs))


class Rule(torch.nn.Module):
    def forward(self, q, k, v, g, beta):
        return chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_length(strict):
    short, long = (tuple(Case(tokens=n).inputs()[name] for name in ("q", "k", "v", "g", "beta")) for n in (20, 90))
    tokens = torch.export.Dim("tokens")
    program = torch.export.export(Rule(), short, dynamic_shapes=[{1: tokens}] * 5, strict=strict)
    assert_same_bits(program.module()(*long), Rule()(*long))


def test_meta_tensors_give_shapes():
    o, final_state = chunk_gated_delta_rule(**replace(RAGGED, keys=8, values=16).inputs("meta"))
    assert (o.shape, final_state.shape, final_state.dtype) == ((1, 330, 2, 16), (5, 2, 8, 16), FP32)


@pytest.mark.parametrize("gradients", [False, True])
def test_opcheck(gradients):
    inputs = Case(tokens=20, offsets=(0, 3, 20), raw=True, dtype=FP32).inputs()
    inputs["k"].requires_grad_(gradients)
    report = torch.library.opcheck(
        torch.ops.deltaflux.gated_delta_rule.default,
        Problem(**inputs, backend="torch" if gradients else None)[:PLAIN_FIELDS],
    )
    assert set(report.values()) == {"SUCCESS"}
