"""Rounded weights in the CPU's memory: levels in fields of fixed width. `jobs` describes the bytes."""
