"""Floats in a device's memory, in the smallest form that it decodes quickly. `format` describes the bytes."""
