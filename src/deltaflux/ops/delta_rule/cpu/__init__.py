"""The `cpu` back end, in Numba. docs/cpu.md has the method."""
