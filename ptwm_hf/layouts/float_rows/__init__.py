"""bfloat16 weights on a device as rows of 12-bit floats, for fused products. `format` describes the bytes."""
