"""What the two layouts of rows share. Each thread of their kernels finds its weights without a scan."""
