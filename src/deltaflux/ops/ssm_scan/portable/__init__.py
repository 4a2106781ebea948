"""The `triton` back end. `plan` gives the order of its kernels."""
