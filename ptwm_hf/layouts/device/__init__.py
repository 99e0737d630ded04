"""What the layouts of devices share: one buffer, the way there, and launching and checking kernels."""
