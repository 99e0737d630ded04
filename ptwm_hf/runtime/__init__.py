"""Weights that stay compressed in memory, and the decoders for devices. This layer knows torch alone."""
