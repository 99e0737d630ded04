"""The vector language that kernels are written in. Only the compiler imports it."""
