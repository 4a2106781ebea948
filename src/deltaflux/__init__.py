"""Exact, fast kernels for linear-recurrent sequence layers."""

from deltaflux import reference
from deltaflux.ops.delta_rule.api import chunk_gated_delta_rule

__version__ = "0.1.0"
__all__ = ["chunk_gated_delta_rule", "reference"]
