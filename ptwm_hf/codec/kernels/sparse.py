"""Spreads a sparse tensor's values back among its zeros."""

from typing import Any

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import SPARSE_SEGMENT, Scatter
from ptwm_hf.codec.language.memory import get8, get64, reader, routine, writer


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    size = int(variant)
    get_word, put_word = reader(size), writer(size)

    @routine
    def scatter(job: Scatter, item: int, scratch: int) -> int:
        """Kind 0 is +0, 1 the next value, 2 is -0. `values` has one spare word, so no branch is needed."""
        at, end, invalid = get64(job.firsts, item), get64(job.firsts, item + 1), False
        for i in range(item * SPARSE_SEGMENT, min((item + 1) * SPARSE_SEGMENT, job.length)):
            kind = get8(job.kinds, i)
            put_word(job.out, i, get_word(job.values, min(at, end)) & -(kind & 1) | (kind >> 1) << 8 * size - 1)
            at += kind & 1
            invalid |= kind > 2
        return 1 if invalid or at != end else 0

    return {jobs.SCATTER: scatter}
