"""Rounded weights on a device as rows of levels in fields of one width. `format` describes the bytes."""
