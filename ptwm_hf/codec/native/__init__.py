"""Caches, loads and runs compiled kernels."""
