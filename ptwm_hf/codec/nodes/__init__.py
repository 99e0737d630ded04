"""The kinds of node that a blob is a small tree of. A node's class reads it and writes it."""
