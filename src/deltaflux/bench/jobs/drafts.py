"""The jobs of speculative decoding and of deferred state writes. `deferred` and `speculate` time many steps a call."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from deltaflux import DecodeCache, Drafts, commit_drafts, decode_gated_delta_rule
from deltaflux.bench import peers
from deltaflux.bench.accuracy import relative_error
from deltaflux.bench.inputs import Shape, exact_result, make_decode_inputs
from deltaflux.bench.job import Inputs, Job, Problems
from deltaflux.bench.timing import Call

STEPS, ROUNDS = 64, 12
DRAFTS, ACCEPTED = 4, 3
_PER_TOKEN = ("q", "k", "v", "g", "beta")
Function = Callable[..., Any]


def _problems(tokens: int, batches: tuple[int, ...], layouts: tuple[str, ...], suffix: str, gpu: bool) -> Problems:
    shapes = [Shape(16, 32, (tokens,) * batch) for batch in (batches if gpu else (1,))]
    return {f"{x} {layout}{suffix}": partial(make_decode_inputs, x, layout) for x in shapes for layout in layouts}


def _checker(repeats: int, kept: int, inputs: Inputs) -> Callable[[Any], float]:
    """Of the last call's output, after `repeats` calls that each kept this many tokens. It samples the batch."""
    rows = torch.arange(0, len(inputs["v"]), 17, device=inputs["v"].device)
    order = [*range(kept)] * repeats + [*range(inputs["v"].shape[1])]
    whole = {name: inputs[name][rows][:, order] for name in _PER_TOKEN}
    others = {name: x for name, x in inputs.items() if name not in ("state", "state_indices")}
    state = inputs["state"][inputs["state_indices"][rows] if "state_indices" in inputs else rows]
    exact = exact_result(others | whole | {"initial_state": state})[0][:, kept * repeats :]
    return lambda o: relative_error(o[rows], exact, head_axis=2)


def _repeat(count: int, call: Call) -> Call:
    def calls() -> object:
        for _ in range(count - 1):
            call()
        return call()

    return calls


def _cached(inputs: Inputs) -> Inputs:
    k, v_first = inputs["k"], inputs["state_v_first"]
    cache = DecodeCache(inputs["state"], k.shape[2], k.dtype, drafts=k.shape[1], state_v_first=v_first)
    return inputs | {"state": cache, "out": torch.empty_like(inputs["v"])}


def _deferred(function: Function, inputs: Inputs) -> Call:
    return _repeat(STEPS, partial(function, **_cached(inputs)))


def _flashinfer_steps(inputs: Inputs) -> Call:
    step: Function = peers.flashinfer_decode(inputs)
    return _repeat(STEPS, lambda: step()[0])


def _round(function: Function, inputs: Inputs) -> Call:
    accepted = torch.full(inputs["v"].shape[:1], ACCEPTED, device=inputs["v"].device)

    def call() -> object:
        o = function(**inputs, drafts=Drafts())
        inputs["state"].commit(accepted, inputs.get("state_indices"))
        return o

    return call


def _verify(function: Function, inputs: Inputs) -> Call:
    """A round before it leaves entries pending, as in a server. Their gates are shut, so the state stays the same."""
    cached = _cached(inputs)
    _round(function, cached | dict.fromkeys(("g", "beta"), torch.full_like(inputs["g"], -1e4)))()
    return partial(function, **cached, drafts=Drafts())


def _step_buffer(inputs: Inputs) -> Tensor:
    return inputs["state"].new_empty(*inputs["v"].shape[:2], *inputs["state"].shape[1:])  # type: ignore[no-any-return]


def _verify_steps(function: Function, inputs: Inputs) -> Call:
    states = _step_buffer(inputs).flatten(0, 1)
    slots = torch.arange(len(states), device=states.device).view(inputs["v"].shape[:2])
    return partial(function, **inputs, drafts=Drafts(None, slots, states), out=torch.empty_like(inputs["v"]))


def _flashinfer_verify(inputs: Inputs, states: Tensor | None = None) -> Call:
    """It stores the state after every token, and leaves the pool alone."""
    if "state_indices" not in inputs:
        raise NotImplementedError("it takes only a pool of v-first states")
    call = partial(
        importlib.import_module("flashinfer.gdn_decode").gated_delta_rule_mtp,
        **{name: inputs[name] for name in ("q", "k", "v", "A_log", "dt_bias")},
        a=inputs["g"],
        b=inputs["beta"],
        initial_state=inputs["state"],
        initial_state_indices=inputs["state_indices"],
        output=torch.empty_like(inputs["v"]),
        intermediate_states_buffer=_step_buffer(inputs) if states is None else states,
        disable_state_update=True,
    )
    return lambda: call()[0]


def _flashinfer_rounds(inputs: Inputs) -> Call:
    """It has no commit of its own on Hopper, so `commit_drafts` copies the accepted state for it."""
    states = _step_buffer(inputs)
    verify, (batch, tokens) = _flashinfer_verify(inputs, states), states.shape[:2]
    drafts = Drafts(None, torch.arange(batch * tokens, device=states.device).view(batch, tokens), states.flatten(0, 1))
    accepted = torch.full((batch,), ACCEPTED, device=states.device)

    def call() -> object:
        o = verify()
        commit_drafts(inputs["state"], accepted, drafts, state_indices=inputs["state_indices"])
        return o

    return _repeat(ROUNDS, call)


_VERIFY = Job(
    decode_gated_delta_rule,
    partial(_problems, DRAFTS, (1, 16, 128), ("pool", "k-first"), ""),
    {"flashinfer": _flashinfer_verify},
    partial(_checker, 0, 0),
    _verify,
    shares_check=True,
)
JOBS = {
    "deferred": _VERIFY._replace(
        problems=partial(_problems, 1, (16, 64, 256), ("v-first", "k-first", "pool"), f" {STEPS} steps"),
        peers={"flashinfer": _flashinfer_steps},
        checker=partial(_checker, STEPS - 1, 1),
        bind=_deferred,
    ),
    "verify": _VERIFY,
    "verify-steps": _VERIFY._replace(bind=_verify_steps),
    "speculate": _VERIFY._replace(
        problems=partial(_problems, DRAFTS, (1, 16, 128), ("pool",), f" {ROUNDS} rounds"),
        peers={"flashinfer": _flashinfer_rounds},
        checker=partial(_checker, ROUNDS - 1, ACCEPTED),
        bind=lambda function, inputs: _repeat(ROUNDS, _round(function, _cached(inputs))),
    ),
}
