"""The gated delta rule's place in autograd and in traced graphs. An operator's arguments are a `Problem`'s fields."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from deltaflux.ops.delta_rule import backends, training
from deltaflux.ops.delta_rule.inputs import check
from deltaflux.ops.delta_rule.problem import PLAIN_FIELDS, TENSORS, Problem
from deltaflux.runtime.dispatch import is_traced, needs_gradients
from deltaflux.runtime.operation import Fields, Operation, register

# The default lets programs that were exported without that argument load.
_FIELDS = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, Tensor? initial_state, "
    "Tensor? cu_seqlens, Tensor? state_indices, Tensor? out, float? scale, bool output_final_state, "
    "bool use_qk_l2norm_in_kernel, bool use_gate_in_kernel, bool use_beta_sigmoid_in_kernel, bool allow_neg_eigval, "
    "bool state_v_first, str? backend, str form, bool? batch_invariant=None"
)
_IN_PLACE_FIELDS = _FIELDS.replace("Tensor? initial_state", "Tensor(a!) state").replace("Tensor? out", "Tensor(b!) out")
_POOL_FIELDS = _IN_PLACE_FIELDS.removesuffix("=None") + (
    ", SymInt padding, Tensor? write_indices, Tensor? fresh, Tensor(c!)? checkpoint_states, Tensor? checkpoint_tokens, "
    "Tensor? checkpoint_slots"
)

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
    axes="q=b.h. k=b.h. v=b.h. g=b.h beta=b.h A_log=h dt_bias=h initial_state=bh.. cu_seqlens=. -> b.h. bh..",
)
run = register(OPERATION)


@torch.library.custom_op(
    "deltaflux::decode_gated_delta_rule", mutates_args=("state", "out"), schema=f"({_IN_PLACE_FIELDS}) -> ()"
)
def _decode(*fields: Any) -> None:
    backends.run(fields[:TENSORS], fields[TENSORS:])


@torch.library.custom_op(
    "deltaflux::pooled_gated_delta_rule",
    mutates_args=("state", "out", "checkpoint_states"),
    schema=f"({_POOL_FIELDS}) -> ()",
)
def _pooled(*fields: Any) -> None:
    inputs, options = fields[:TENSORS] + fields[PLAIN_FIELDS + 1 :], fields[TENSORS : PLAIN_FIELDS + 1]
    (backends.prefill if Problem(*fields).chunked else backends.run)(inputs, options)


def in_place(function: Callable[[Fields, Fields], Any], tensors: Fields, options: Fields) -> Tensor:
    """Prefill or decode, where `function` is what takes real tensors."""
    if not is_traced(tensors[0]) and not needs_gradients(tensors):
        o: Tensor = function(tensors, options)[0]
        state, checkpoints = tensors[7], tensors[-3] if len(tensors) > TENSORS else None
        # Autograd cannot see a kernel's writes, and must not use what it saved before.
        increment_version((state, o) if checkpoints is None else (state, o, checkpoints))
        return o
    problem = check(Problem.of(tensors, options))  # It refuses gradients.
    o, _ = problem.new_outputs()
    if len(tensors) == TENSORS:
        _decode(*problem[: TENSORS - 1], o, *problem[TENSORS:PLAIN_FIELDS])
    else:
        _pooled(*problem[: TENSORS - 1], o, *problem[TENSORS:])
    return o
