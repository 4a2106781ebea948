"""Exact, fast kernels for linear-recurrent sequence layers."""

from deltaflux import distributed, integrations, nn, reference
from deltaflux.ops.causal_conv.api import causal_conv1d, causal_conv1d_update
from deltaflux.ops.delta_rule.api import (
    chunk_gated_delta_rule,
    decode_gated_delta_rule,
    prefill_gated_delta_rule,
    recurrent_gated_delta_rule,
)
from deltaflux.ops.delta_rule.cache import DecodeCache
from deltaflux.ops.drafts.api import commit_drafts
from deltaflux.ops.drafts.problem import Drafts
from deltaflux.ops.gated_rms_norm.api import gated_rms_norm
from deltaflux.ops.gates.api import gated_delta_gates
from deltaflux.ops.ssm_scan.api import ssm_scan
from deltaflux.ops.stages.api import chunk_cumsum, chunk_fwd_h, chunk_fwd_o, chunk_kkt, chunk_w_u, solve_tril
from deltaflux.ops.warmup import warmup
from deltaflux.runtime.pools import Checkpoints, Slots

__version__ = "0.3.0"
__all__ = [
    "Checkpoints",
    "DecodeCache",
    "Drafts",
    "Slots",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_cumsum",
    "chunk_fwd_h",
    "chunk_fwd_o",
    "chunk_gated_delta_rule",
    "chunk_kkt",
    "chunk_w_u",
    "commit_drafts",
    "decode_gated_delta_rule",
    "distributed",
    "gated_delta_gates",
    "gated_rms_norm",
    "integrations",
    "nn",
    "prefill_gated_delta_rule",
    "recurrent_gated_delta_rule",
    "reference",
    "solve_tril",
    "ssm_scan",
    "warmup",
]
