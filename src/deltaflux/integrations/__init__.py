"""deltaflux inside other libraries. Nothing here imports its library before it is asked to change it."""

from deltaflux.integrations import fla, transformers

__all__ = ["fla", "transformers"]
