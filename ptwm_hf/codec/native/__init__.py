"""Compiles the numba kernels to machine code, caches it, and runs it on threads."""
