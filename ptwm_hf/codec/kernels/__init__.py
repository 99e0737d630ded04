"""The numba kernels. Only the compiler imports them; `codec.jobs` names each, with its record.

Kernels work on raw addresses and 64-bit integers. A kernel is `body(job, item, scratch) -> status`,
called once per item on any thread; a non-zero status reports a failure. Python checks every number
in a job. The bytes inside a block are not trusted: the kernel checks them against the block's size.
"""
