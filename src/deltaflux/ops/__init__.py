"""The operations, one package each."""
