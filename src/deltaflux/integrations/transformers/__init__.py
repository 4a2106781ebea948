"""Run the Gated DeltaNet layers of transformers on deltaflux."""

from deltaflux.integrations.transformers.patching import patch, unpatch

__all__ = ["patch", "unpatch"]
