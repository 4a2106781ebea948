"""The `hopper` back end: warp-specialised Gluon kernels for compute capability 9.0."""
