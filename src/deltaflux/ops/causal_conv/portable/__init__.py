"""The `triton` back end of the convolution."""
