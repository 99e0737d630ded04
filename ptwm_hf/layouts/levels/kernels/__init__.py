"""The numba kernels that pack, decode and multiply levels. Only the compiler imports them."""
