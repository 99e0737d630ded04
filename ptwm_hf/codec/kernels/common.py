"""Kernels that do not depend on the word size: page checksums, joining blocks, and reading on threads."""

from typing import Any

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import PAGE, Checksum, Concatenate, Read
from ptwm_hf.codec.language.memory import get8, get32, get64, move, opaque, pread, prefetch, put32, routine
from ptwm_hf.codec.language.vector import crc8, crc64

_ONES = 0xFFFFFFFF


@routine
def _settle(job: Checksum, page: int, crc: int) -> int:
    if job.verify:
        return 0 if get32(job.sums, page) == crc ^ _ONES else 1
    put32(job.sums, page, crc ^ _ONES)
    return 0


@routine
def check_pages(job: Checksum, first: int) -> int:
    """CRC-32C of four pages at once, because one chain leaves the CPU's CRC unit mostly idle."""
    whole, status = job.size // PAGE, 0
    if first < whole:
        second, third, fourth = min(first + 1, whole - 1), min(first + 2, whole - 1), min(first + 3, whole - 1)
        # A prefetch of memory that is not yet mapped in does nothing, and takes longer than the checksum.
        ahead = job.data + max(min((first + 4) * PAGE, job.size - 4 * PAGE), 0)
        for page in range(first + 4, min(first + 9, whole + 1)):
            opaque(get8(job.data, page * PAGE - 1))
        a = b = c = d = _ONES
        for i in range(PAGE // 8):
            if i & 1 == 0:
                prefetch(ahead + 32 * i)
            a = crc64(a, get64(job.data + first * PAGE, i))
            b = crc64(b, get64(job.data + second * PAGE, i))
            c = crc64(c, get64(job.data + third * PAGE, i))
            d = crc64(d, get64(job.data + fourth * PAGE, i))
        status = _settle(job, first, a) | _settle(job, second, b) | _settle(job, third, c)
        status |= _settle(job, fourth, d)
    rest = job.size - whole * PAGE
    if rest and first <= whole < first + 4:
        crc = _ONES
        for i in range(rest >> 3):
            crc = crc64(crc, get64(job.data + whole * PAGE, i))
        for i in range(job.size - (rest & 7), job.size):
            crc = crc8(crc, get8(job.data, i))
        status |= _settle(job, whole, crc)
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
    """Fails on any short read; the caller then reads in the ordinary way, and learns why."""
    start = item * job.per_item
    size = min(job.per_item, job.size - start)
    return 0 if pread(job.pread, job.descriptor, job.out + start, size, job.offset + start) == size else 1


def kernels(variant: str, vectorised: bool) -> dict[jobs.Kernel, Any]:
    return {jobs.CHECKSUM: checksum, jobs.CONCATENATE: concatenate, jobs.READ: read}
