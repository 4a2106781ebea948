"""Code that runs inside kernels. Modules at this level serve both Triton and Gluon."""
