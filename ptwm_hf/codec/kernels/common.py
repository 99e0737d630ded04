"""The small kernels: page checksums, joining blocks, reading on threads, and filling in a sparse tensor's zeros.

The checksum is CRC-32C because the CPU's instruction for it can run inside the decoding kernel, without the GIL.
"""

from typing import Any

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import PAGE, SPARSE_SEGMENT, Checksum, Concatenate, Read, Scatter
from ptwm_hf.codec.language.memory import (
    get8,
    get32,
    get64,
    move,
    opaque,
    pread,
    prefetch,
    put32,
    reader,
    routine,
    writer,
)
from ptwm_hf.codec.language.vector import crc8, crc64

_ONES = 0xFFFFFFFF


@routine
def _compare_or_store(job: Checksum, page: int, crc: int) -> int:
    """Return 1 if the job verifies, and the page's checksum is another."""
    if job.verify:
        return 0 if get32(job.sums, page) == (crc ^ _ONES) else 1
    put32(job.sums, page, crc ^ _ONES)
    return 0


@routine
def check_pages(job: Checksum, first: int) -> int:
    """Verify or fill in the checksums of four pages at once, since one chain leaves the CPU's CRC unit mostly idle."""
    whole, status = job.size // PAGE, 0
    if first < whole:
        second, third, fourth = min(first + 1, whole - 1), min(first + 2, whole - 1), min(first + 3, whole - 1)
        # A prefetch of memory that is not yet mapped in does nothing, and takes longer than the checksum.
        ahead = job.data + max(min((first + 4) * PAGE, job.size - 4 * PAGE), 0)
        for page in range(first + 4, min(first + 9, whole + 1)):
            opaque(get8(job.data, page * PAGE - 1))
        a = b = c = d = _ONES
        for i in range(PAGE // 8):
            if (i & 1) == 0:
                prefetch(ahead + 32 * i)
            a = crc64(a, get64(job.data + first * PAGE, i))
            b = crc64(b, get64(job.data + second * PAGE, i))
            c = crc64(c, get64(job.data + third * PAGE, i))
            d = crc64(d, get64(job.data + fourth * PAGE, i))
        status = _compare_or_store(job, first, a) | _compare_or_store(job, second, b) | _compare_or_store(job, third, c)
        status |= _compare_or_store(job, fourth, d)
    rest = job.size - whole * PAGE
    if rest and first <= whole < first + 4:
        crc = _ONES
        for i in range(rest >> 3):
            crc = crc64(crc, get64(job.data + whole * PAGE, i))
        for i in range(job.size - (rest & 7), job.size):
            crc = crc8(crc, get8(job.data, i))
        status |= _compare_or_store(job, whole, crc)
    return status


@routine
def checksum(job: Checksum, item: int, scratch: int) -> int:
    return check_pages(job, 4 * item)


@routine
def concatenate(job: Concatenate, item: int, scratch: int) -> int:
    start = get64(job.offsets, item)
    move(job.out + start, job.slots + item * job.slot_size, get64(job.offsets, item + 1) - start)
    return 0


@routine
def read(job: Read, item: int, scratch: int) -> int:
    """Read one piece of a file. On a short read it fails; the caller then reads in the ordinary way."""
    start = item * job.per_item
    size = min(job.per_item, job.size - start)
    return 0 if pread(job.pread, job.descriptor, job.out + start, size, job.offset + start) == size else 1


def _scatterer(size: int) -> Any:
    get_word, put_word = reader(size), writer(size)

    @routine
    def scatter(job: Scatter, item: int, scratch: int) -> int:
        """Spread one segment's values among its zeros: kind 0 is +0, 1 the next value, and 2 is -0.

        `values` has one spare word, so no branch is needed.
        """
        at, end, invalid = get64(job.firsts, item), get64(job.firsts, item + 1), False
        for i in range(item * SPARSE_SEGMENT, min((item + 1) * SPARSE_SEGMENT, job.length)):
            kind = get8(job.kinds, i)
            put_word(job.out, i, (get_word(job.values, min(at, end)) & -(kind & 1)) | ((kind >> 1) << (8 * size - 1)))
            at += kind & 1
            invalid |= kind > 2
        return 1 if invalid or at != end else 0

    return scatter


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    """`variant` is a word size, or 0 for the kernels that need none."""
    if size := int(variant):
        return {jobs.SCATTER: _scatterer(size)}
    return {jobs.CHECKSUM: checksum, jobs.CONCATENATE: concatenate, jobs.READ: read}
