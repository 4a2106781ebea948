"""How each peer is called. Each function binds our keyword arguments to a call, or raises if the peer cannot run it."""

import importlib
import os
from functools import partial
from typing import Any

from deltaflux.bench.job import Inputs
from deltaflux.bench.timing import Call

PACKAGES = {"fla": "cuda", "flash_qla": "cuda", "flashinfer": "cuda", "transformers": "cpu"}
"""Each peer, and the kind of device that it is timed on."""


def _fla(module: str = "") -> Any:
    os.environ["FLA_FLASH_QLA"] = "0"  # Or FLA hands its calls to FlashQLA.
    return importlib.import_module(f"fla.ops.gated_delta_rule{module}")


def _require_usual_heads(inputs: Inputs) -> None:
    if inputs["k"].shape[3] != 128 or inputs["v"].shape[3] != 128 or inputs["v"].element_size() != 2:
        raise NotImplementedError("it takes only 16-bit inputs with K = V = 128")


def _require_plain(inputs: Inputs) -> None:
    _require_usual_heads(inputs)
    if "A_log" in inputs:
        raise NotImplementedError("its prefill takes no raw gates")


def fla_prefill(inputs: Inputs) -> "partial[Any]":
    return partial(_fla().chunk_gated_delta_rule, **{**inputs, "cu_seqlens": inputs["cu_seqlens"].long()})


def flash_qla_prefill(inputs: Inputs) -> "partial[Any]":
    _require_plain(inputs)
    return partial(importlib.import_module("flash_qla").chunk_gated_delta_rule, **inputs)


def flashinfer_prefill(inputs: Inputs) -> Call:
    """Its linear gates and its bound on the longest sequence are prepared outside the timed call."""
    _require_plain(inputs)
    function = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule
    tensors = (inputs["q"][0], inputs["k"][0], inputs["v"][0], inputs["g"][0].exp(), inputs["beta"][0])
    options = {name: inputs[name] for name in ("initial_state", "output_final_state", "cu_seqlens")}
    return partial(function, *tensors, **options, max_seqlen=int(inputs["cu_seqlens"].diff().max()))


def fla_recurrent(inputs: Inputs) -> Call:
    return partial(_fla().fused_recurrent_gated_delta_rule, **inputs)


def _require_no_pool(inputs: Inputs) -> None:
    if "state_indices" in inputs:
        raise NotImplementedError("it has no state pools")


def fla_decode(inputs: Inputs) -> Call:
    """It returns a new state, which moves the same bytes as an update in place."""
    _require_no_pool(inputs)
    others = {name: x for name, x in inputs.items() if name != "state"}
    return fla_recurrent({**others, "initial_state": inputs["state"], "output_final_state": True})


def flashinfer_decode(inputs: Inputs) -> Call:
    _require_usual_heads(inputs)
    module = importlib.import_module("flashinfer.gdn_decode")
    function = (
        module.gated_delta_rule_decode_pretranspose if inputs["state_v_first"] else module.gated_delta_rule_decode
    )
    state, pool = inputs["state"], {}
    if "state_indices" in inputs:
        state, pool = None, {"initial_state": state, "initial_state_indices": inputs["state_indices"]}
    gates = (inputs["A_log"], inputs["g"], inputs["dt_bias"], inputs["beta"])
    return partial(function, inputs["q"], inputs["k"], inputs["v"], state, *gates, **pool)


def fla_gates(inputs: Inputs) -> Call:
    gate = _fla(".gate").fused_gdn_gate
    return lambda: (gate(inputs["a"], inputs["A_log"], inputs["dt_bias"]), inputs["b"].sigmoid())
