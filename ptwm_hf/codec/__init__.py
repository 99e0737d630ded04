"""Tensors to blobs and back. This layer knows no files. docs/format.md describes the bytes.

A `blob` is a small tree of `nodes` in checksummed `pages`. The `encoder` chooses the nodes, as a `recipe` asks, and
`tensors` decodes into torch's memory. `levels` and `step_book` hold rounded weights.

Nodes hand `jobs` to `kernels`, which are written in a vector `language`. The `compiler` turns those into object files,
and `native` caches, loads and runs them.
"""
