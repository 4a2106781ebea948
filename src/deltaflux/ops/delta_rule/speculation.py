"""Decode with drafts or a `DecodeCache`: its problem, its validation and its operator."""

from typing import Any, NamedTuple

from torch import Tensor

from deltaflux.ops.delta_rule import backends, generic_decode, inputs, log
from deltaflux.ops.delta_rule.cache import DecodeCache
from deltaflux.ops.delta_rule.log import Log
from deltaflux.ops.delta_rule.problem import TENSORS, Problem
from deltaflux.ops.drafts import generic
from deltaflux.ops.drafts.problem import (
    SCHEMA,
    UNLIMITED,
    Bounds,
    Drafts,
    check_drafts,
    draft_fields,
    find_bounds,
    own_slots,
)
from deltaflux.runtime import in_place
from deltaflux.runtime.dispatch import is_traced
from deltaflux.runtime.operation import Fields

_FLAGS = (
    *("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"),
    *("state_v_first", "batch_invariant"),
)
_OPTIONS = ("padding", "scale", *_FLAGS, "backend")
_NO_LOG = (None,) * len(Log._fields)


class Step(NamedTuple):
    rule: Problem  # With drafts its form is "prefill", which is in place and takes any number of tokens.
    drafts: Drafts  # All None without drafts.
    log: Log | None

    @property
    def drafting(self) -> bool:
        return self.rule.form == "prefill"

    @property
    def bounds(self) -> Bounds:
        width = UNLIMITED if self.log is None else self.log.width
        return find_bounds(self.drafts, self.rule.pool, self.rule.padding, width)


def _step(*fields: Any) -> Step:
    fresh, *tensors, drafting = fields[TENSORS : -len(_OPTIONS)]
    options = dict(zip(_OPTIONS, fields[-len(_OPTIONS) :], strict=True))
    rule = Problem(*fields[:TENSORS], fresh=fresh, form="prefill" if drafting else "decode", **options)  # type: ignore[misc]
    return Step(rule, Drafts(*tensors[:4]), None if tensors[4] is None else Log(*tensors[4:]))


def _fields(step: Step) -> Fields:
    options = [getattr(step.rule, name) for name in _OPTIONS]
    return *step.rule[:TENSORS], step.rule.fresh, *step.drafts, *(step.log or _NO_LOG), step.drafting, *options


def _check(step: Step) -> Step:
    in_place.refuse_gradients("decode", step.rule[:TENSORS], ", or use recurrent_gated_delta_rule")
    rule = inputs.check(step.rule)
    if step.log is not None:
        keys = step.log.keys
        if (rule.k.shape[2], rule.k.dtype) != (keys.shape[2], keys.dtype):
            raise ValueError(
                f"the cache was made for k with {keys.shape[2]} heads of {keys.dtype}, "
                f"got {rule.k.shape[2]} of {rule.k.dtype}"
            )
        if step.drafts.slots is not None:
            raise ValueError("a cache keeps its own drafts, so drafts.slots must be None, got a tensor")
    tokens = rule.v.shape[1] if rule.cu_seqlens is None else 0
    check_drafts(step.drafts, rule.pool, rule.sequences, tokens, UNLIMITED if step.log is None else step.log.width)
    return Step(rule, step.drafts, step.log)


def _check_values(step: Step) -> None:
    rule = step.rule
    inputs.check_index_values(rule)
    generic.check_values(step.drafts, step.bounds, rule.cu_seqlens, rule.v.shape[1], rule.routes())


def _run_torch(step: Step) -> None:
    generic_decode.decode(step.rule, step.drafts if step.drafting else None, step.bounds, step.log)


_decode = in_place.register(
    in_place.InPlace(
        name="decode_drafts",
        schema="Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? A_log, Tensor? dt_bias, Tensor(a!) state, "
        f"Tensor? cu_seqlens, Tensor? state_indices, Tensor(b!) out, Tensor? fresh, {SCHEMA}, {log.SCHEMA}, "
        f"bool drafting, SymInt padding, float? scale, {', '.join(f'bool {name}' for name in _FLAGS)}, str? backend",
        problem=_step,
        check=_check,
        check_values=_check_values,
        limit=lambda step, backend: backends.LIMITS[backend](step.rule),
        is_empty=lambda step: step.rule.v.shape[1] == 0 or step.rule.sequences == 0,
        run_torch=_run_torch,
        planners={"triton": f"{__package__}.portable.drafts:plan", "cpu": f"{__package__}.cpu.drafts:plan"},
        fields=_fields,
        like=2,
    )
)


def _starts_at(out: Any, v: Any) -> bool:
    if not isinstance(out, Tensor) or not isinstance(v, Tensor):
        return False
    return out is v or (not is_traced(out) and out.data_ptr() == v.data_ptr())


def decode(tensors: Fields, state: Any, state_indices: Any, out: Any, drafts: Any, options: Fields) -> Tensor:
    """`tensors` are q to dt_bias and then cu_seqlens, and `options` are `_OPTIONS` without the first."""
    read, _, fresh, padding = own_slots(state_indices)
    kept: Fields = _NO_LOG
    if isinstance(state, DecodeCache):
        if state.state_v_first != options[5]:
            raise ValueError(f"the cache was made with state_v_first={state.state_v_first}, got {options[5]}")
        state, kept = state._tensors[0], state._tensors[1:]
    tables = draft_fields(drafts, state)
    if tables[0] is not None and _starts_at(out, tensors[2]):  # A tree reads its tokens again.
        tensors = (*tensors[:2], tensors[2].clone(), *tensors[3:])
    fields = (*tensors[:7], state, tensors[7], read, out, fresh, *tables, *kept)
    return _decode(fields, (drafts is not None, padding, *options))  # type: ignore[no-any-return]
