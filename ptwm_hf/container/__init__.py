"""One weight file. docs/format.md describes its bytes.

Reading goes from a `source` of bytes, through its `header` and our `manifest` there, to a `shard` with its `stored`
tensors. `foreign` opens other packages' files, `marks` tells ours from plain ones at a glance, and `writer` writes.
"""
