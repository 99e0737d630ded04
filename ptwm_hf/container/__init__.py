"""Safetensors files, shards, indexes and atomic writes. This layer knows nothing of transformers."""
