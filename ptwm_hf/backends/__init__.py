"""Decoders and products, one module for each kind of hardware."""
