"""The `triton` back end: kernels for every GPU that Triton supports."""
