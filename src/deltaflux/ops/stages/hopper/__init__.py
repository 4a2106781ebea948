"""The `hopper` back end."""
