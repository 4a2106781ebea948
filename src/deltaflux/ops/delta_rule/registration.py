"""The gated delta rule's place in autograd and in traced graphs. An operator's arguments are a `Problem`'s fields."""

from typing import Any

import torch
from torch import Tensor

from deltaflux.ops.delta_rule import backends, training
from deltaflux.ops.delta_rule.inputs import check
from deltaflux.ops.delta_rule.problem import TENSORS, Problem
from deltaflux.runtime.dispatch import is_traced, needs_gradients
from deltaflux.runtime.operation import Fields, Operation, register

_FIELDS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, Tensor? initial_state, "
    "Tensor? cu_seqlens, Tensor? state_indices, Tensor? out, float? scale, bool output_final_state, "
    "bool use_qk_l2norm_in_kernel, bool use_gate_in_kernel, bool use_beta_sigmoid_in_kernel, bool allow_neg_eigval, "
    "bool state_v_first, str? backend, str form"
)
_DECODE_FIELDS = _FIELDS.replace("Tensor? initial_state", "Tensor(a!) state").replace("Tensor? out", "Tensor(b!) out")

OPERATION = Operation(
    name="gated_delta_rule",
    schema=_FIELDS,
    results=2,
    problem=Problem,
    check=check,
    uses_kernel=backends.uses_kernel,
    run=backends.run,
    run_torch=backends.run_torch,
    run_backward=training.run_backward,
    new_saved=training.new_saved,
    run_saving=training.run_saving,
)
run = register(OPERATION)


@torch.library.custom_op(
    "deltaflux::decode_gated_delta_rule", mutates_args=("state", "out"), schema=f"({_DECODE_FIELDS}) -> ()"
)
def _decode(*fields: Any) -> None:
    backends.run(fields[:TENSORS], fields[TENSORS:])


def decode(tensors: Fields, options: Fields) -> Tensor:
    if not is_traced(tensors[0]) and not needs_gradients(tensors):
        return backends.run(tensors, options)[0]
    problem = check(Problem(*tensors, *options))  # It refuses gradients.
    o, _ = problem.new_outputs()
    _decode(*problem[: TENSORS - 1], o, *problem[TENSORS:])
    return o
