"""Context parallelism: operations on sequences whose tokens are divided, in order, among the ranks of a group."""

from deltaflux.distributed.api import causal_conv1d, chunk_gated_delta_rule

__all__ = ["causal_conv1d", "chunk_gated_delta_rule"]
