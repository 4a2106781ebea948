"""Send FLA's own calls of the gated delta rule to deltaflux."""

import importlib
import inspect
import os
from typing import Any

from deltaflux.integrations.fla import channels, context
from deltaflux.integrations.fla.functions import (
    CHUNK_KEYWORDS,
    chunk_gated_delta_rule,
    fused_recurrent_gated_delta_rule,
)

# FLA does not dispatch its recurrent form, so the function that launches that kernel is replaced.
_RECURRENT, _LAUNCH = "fla.ops.gated_delta_rule.fused_recurrent", "fused_recurrent_gated_delta_rule_fwd"
_PARAMETERS = tuple(inspect.signature(chunk_gated_delta_rule).parameters)[:-1]
_KEYWORDS = CHUNK_KEYWORDS.union(_PARAMETERS)

_replaced: list[Any] = []  # FLA's launch function, while registered.


class _Backend:
    backend_type = "deltaflux"
    priority = 1  # The lowest wins. FlashQLA has 3, and Ascend's own kernels 0.
    chunk_gated_delta_rule = staticmethod(chunk_gated_delta_rule)

    def is_enabled(self) -> bool:
        return bool(_replaced)

    def chunk_gated_delta_rule_verifier(self, *args: Any, **kwargs: Any) -> tuple[bool, str | None]:
        """A call that is declined goes on to FLA's other back ends."""
        given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        if given.get("return_intermediate_states"):
            return False, "deltaflux does not take return_intermediate_states"
        if given.get("cp_context") is not None and (reason := context.why_refused(given["cp_context"])):
            return False, reason
        if unknown := kwargs.keys() - _KEYWORDS:
            return False, f"deltaflux does not take {', '.join(sorted(unknown))}"
        return True, None


def _launch_recurrent(**arguments: Any) -> Any:
    in_place = arguments.keys() & {"out", "inplace_final_state"}
    if in_place or channels.are_gated(arguments.get("gk"), arguments.get("gv"), arguments["beta"]):
        return _replaced[0](**arguments)
    return fused_recurrent_gated_delta_rule(**arguments, use_gate_in_kernel=arguments.get("A_log") is not None)


def register() -> None:
    """Make FLA's `chunk_gated_delta_rule` and `fused_recurrent_gated_delta_rule`, and so its layers, use deltaflux.

    Calls with `return_intermediate_states`, gates for each channel, unknown keywords or a `cp_context` that deltaflux
    refuses stay with FLA.
    """
    version = importlib.import_module("fla").__version__
    if tuple(map(int, version.split(".")[:2])) < (0, 6):
        raise RuntimeError(f"register() needs flash-linear-attention 0.6 or newer, got {version}")
    if os.environ.get("FLA_DISABLE_BACKEND_DISPATCH") == "1":
        raise RuntimeError("register() would have no effect, because FLA_DISABLE_BACKEND_DISPATCH=1 is set")
    if not _replaced:
        backends, recurrent = map(importlib.import_module, ("fla.backends", _RECURRENT))
        backend = type("Deltaflux", (_Backend, backends.BaseBackend), {})
        try:
            backends.register(importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule)(backend)
        except KeyError:  # FLA 0.6.0 dispatches this function by the operation's name.
            backends.register("gated_delta_rule")(backend)
        _replaced.append(getattr(recurrent, _LAUNCH))
        setattr(recurrent, _LAUNCH, _launch_recurrent)


def unregister() -> None:
    """Undo `register`."""
    if _replaced:
        setattr(importlib.import_module(_RECURRENT), _LAUNCH, _replaced.pop())
