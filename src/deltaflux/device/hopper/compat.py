"""The Gluon names that differ between Triton 3.6 and 3.9. No other module knows about versions."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # Renamed in 3.7.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Renamed in 3.8.
copy_to_shared = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
