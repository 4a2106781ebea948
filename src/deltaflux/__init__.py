"""Exact, fast kernels for linear-recurrent sequence layers."""

from deltaflux import reference
from deltaflux.ops.delta_rule.api import chunk_gated_delta_rule, decode_gated_delta_rule, recurrent_gated_delta_rule
from deltaflux.ops.gates.api import gated_delta_gates

__version__ = "0.1.0"
__all__ = [
    "chunk_gated_delta_rule",
    "decode_gated_delta_rule",
    "gated_delta_gates",
    "recurrent_gated_delta_rule",
    "reference",
]
