"""A blob as it is in a file. The CPU decodes it, and multiplies from it if its root is a tiered node."""
