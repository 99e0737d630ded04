"""Rounded weights in the CPU's memory: levels in fields of fixed width.

Read `jobs` first: it describes the bytes, and the scratch memory of the kernels.

| Module | Job |
|---|---|
| `layout` | The `Layout` classes, which bind the kernels |
| `packing` | Chooses the order and the field widths of a band, and allocates it |
| `tile_kernels` | Writes and reads the bytes of a tile |
| `decode_kernels` | Turns tiles into rows of floats |
| `fused_kernels` | The quick matmuls, in 16-bit integers |
| `exact_kernels` | The matmul that has torch's bits |

Only the compiler imports the last four, which need numba. The words *tile*, *group* and *plane* are this package's
own: they mean other things in files, and in the layouts of devices.
"""
