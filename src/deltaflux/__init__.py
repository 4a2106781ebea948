"""Exact, fast kernels for linear-recurrent sequence layers."""

from deltaflux import reference
from deltaflux.ops.delta_rule.api import chunk_gated_delta_rule, decode_gated_delta_rule, recurrent_gated_delta_rule
from deltaflux.ops.gates.api import gated_delta_gates
from deltaflux.ops.causal_conv.api import causal_conv1d, causal_conv1d_update
from deltaflux.ops.gated_rms_norm.api import gated_rms_norm
from deltaflux.ops.stages.api import chunk_cumsum, chunk_fwd_h, chunk_fwd_o, chunk_kkt, chunk_w_u, solve_tril
from deltaflux.ops.ssm_scan.api import ssm_scan

__version__ = "0.1.0"
__all__ = [
    "chunk_gated_delta_rule",
    "decode_gated_delta_rule",
    "gated_delta_gates",
    "recurrent_gated_delta_rule",
    "reference",
    "causal_conv1d",
    "causal_conv1d_update",
    "gated_rms_norm",
    "chunk_cumsum",
    "chunk_fwd_h",
    "chunk_fwd_o",
    "chunk_kkt",
    "chunk_w_u",
    "solve_tril",
    "ssm_scan",
]
