"""The numba kernels that multiply from a tiered blob. Only the compiler imports them."""
