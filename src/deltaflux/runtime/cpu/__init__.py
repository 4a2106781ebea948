"""What the Numba kernels share. Import its modules on first use only: Numba is slow to load."""
