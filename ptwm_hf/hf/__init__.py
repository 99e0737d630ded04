"""Transformers, Accelerate, safetensors and the Hub. This layer knows no bit layouts."""
