"""The gated delta rule with the signatures of flash-linear-attention (FLA) 0.6, and as its back end."""

from deltaflux.integrations.fla.backend import register, unregister
from deltaflux.integrations.fla.functions import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "register",
    "unregister",
]
