"""Benchmarks, behind `deltaflux bench`."""
