"""The kinds of node that a blob is a small tree of. Each module reads and writes one kind."""
