"""Tensors to blobs and back. This layer knows arrays and streams, and no files."""
