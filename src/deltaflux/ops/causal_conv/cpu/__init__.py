"""The `cpu` back end of the convolution."""
