"""Every operation by its definition, in float64. These are slow, and check nothing about their arguments."""

from deltaflux.ops.causal_conv.reference import causal_conv1d
from deltaflux.ops.delta_rule.reference import gated_delta_gates, gated_delta_rule, l2norm
from deltaflux.ops.gated_rms_norm.reference import gated_rms_norm
from deltaflux.ops.ssm_scan.reference import ssm_scan
from deltaflux.ops.stages.reference import chunk_cumsum, chunk_fwd_h, chunk_fwd_o, chunk_kkt, chunk_w_u, solve_tril

__all__ = [
    "causal_conv1d",
    "chunk_cumsum",
    "chunk_fwd_h",
    "chunk_fwd_o",
    "chunk_kkt",
    "chunk_w_u",
    "gated_delta_gates",
    "gated_delta_rule",
    "gated_rms_norm",
    "l2norm",
    "solve_tril",
    "ssm_scan",
]
