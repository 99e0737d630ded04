"""The numba kernel that packs tiles on the CPU, and the Triton kernels that read them."""
