"""Which bits of a word are entropy-coded, which are stored raw, and which never vary.

What the two entropy-coded nodes share: bit fields, and blocks that are coded independently.
"""

import functools
import struct
from array import array
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import Concatenate, Decode, FieldMasks
from ptwm_hf.codec.native.engine import Engine, address, workspace
from ptwm_hf.codec.nodes.node import Cursor, Node, Sink, running_total, windows
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.errors import CorruptCheckpointError

FIELDS = struct.Struct("<7BQ")


class Fields(NamedTuple):
    """word = constant + (low << low_shift) + (symbol << symbol_shift) + (high << high_shift), wrapping.

    float32 that was upcast from bfloat16 is Fields(4, 16, 7, 23, 8, 31, 1, 0): sixteen zero bits are
    dropped, seven mantissa bits and the sign are raw, and the exponent is the symbol.
    """

    word: int  # bytes
    low_shift: int
    low_bits: int
    symbol_shift: int
    symbol_bits: int
    high_shift: int
    high_bits: int
    constant: int

    @property
    def raw_bits(self) -> int:
        return self.low_bits + self.high_bits

    @property
    def held(self) -> int:
        """The mask of the bits that the three fields hold."""
        return sum(((1 << bits) - 1) << shift for shift, bits in self._spans())

    def check(self, unit: int) -> None:
        """Refuse fields that overlap or leave the word, and words that do not tile `unit` bytes."""
        width, end = 8 * self.word, 0
        valid = self.word in (1, 2, 4, 8) and unit % self.word == 0
        for shift, bits in self._spans():
            valid &= shift < width and bits < width + 1 and (not bits or shift >= end)
            end = shift + bits if bits else end
        if not valid or end > width or self.symbol_bits > 8 or self.low_bits >= width or self.constant >> width:
            raise CorruptCheckpointError(f"invalid bit fields {tuple(self)}")

    def _spans(self) -> list[tuple[int, int]]:
        return [self[1:3], self[3:5], self[5:7]]


BFLOAT16 = Fields(2, 0, 7, 7, 8, 15, 1, 0)


def signed(value: int) -> int:
    """An unsigned 64-bit value as the int64 that kernels compute with."""
    return value - (value >> 63 << 64)


@functools.lru_cache(1024)
def kernel_masks(f: Fields, unit: int) -> array:
    """The checked fields, in the form that kernels read."""
    f.check(unit)
    masks = FieldMasks(
        low_shift=f.low_shift,
        low_bits=f.low_bits,
        low_mask=(1 << f.low_bits) - 1,
        symbol_shift=f.symbol_shift,
        symbol_mask=(1 << f.symbol_bits) - 1,
        high_shift=f.high_shift,
        high_mask=(1 << f.high_bits) - 1,
        raw_bits=f.raw_bits,
        lost_mask=(1 << 8 * f.word) - 1 - f.held,
        constant=f.constant,
        is_bfloat16=f == BFLOAT16,
    )
    return array("q", map(signed, masks))


MALFORMED_BLOCK = "a block is malformed, although its checksum holds"


class BlockNode(Node):
    DECODE: ClassVar[jobs.Kernel[Decode]]
    BLOCK: ClassVar[int]
    SCRATCH: ClassVar[int]
    offsets: np.ndarray

    def __init__(self, cursor: Cursor, size: int, unit: int, fields: Fields) -> None:
        super().__init__(cursor, size, unit)
        self.fields = fields
        self.masks = kernel_masks(self.fields, unit)
        self.length = size // self.fields.word
        self.blocks = -(-self.length // self.BLOCK)

    def decode(self, stream: array, start: int, stop: int, out: int, engine: Engine) -> None:
        """Run the decoding kernel on bytes `start` to `stop`."""
        block_size = self.BLOCK * self.fields.word
        for low, high in windows(start, stop, WINDOW):
            at = self.offsets.item(low // block_size)
            data = self.pages.fetch(at, self.offsets.item(-(-high // block_size)))
            job, blocks = self.job(stream, address(data) - at, low, high, out + low - start)
            if engine.run(self.DECODE, self.fields.word, job, blocks, self.SCRATCH):
                raise CorruptCheckpointError(MALFORMED_BLOCK)

    def job(self, stream: array, origin: int, start: int, stop: int, out: int) -> tuple[Decode, int]:
        """The job for these bytes, and its blocks. `origin` is where the blob would begin, given where those lie."""
        job = Decode(stream.buffer_info()[0], origin, start // self.fields.word, stop // self.fields.word, out, 0)
        return job, -(-job.stop // self.BLOCK) - job.start // self.BLOCK


def write_blocks(
    sink: Sink, blocks: int, slot_size: int, encode: Callable[[int, int, int, int], None], engine: Engine
) -> None:
    """Write the block sizes, then the blocks.

    A block's place depends on the sizes of those before it. So `encode(first, count, slots, sizes)`
    puts a window of blocks into slots of the worst-case size, and they are then moved together.
    """
    sizes = sink.reserve(4 * blocks).view("<u4")
    step = max(2 * WINDOW // slot_size, 2 * engine.threads)
    slots = workspace("slots", step * slot_size)
    for first, last in windows(0, blocks, step):
        encode(first, last - first, slots, address(sizes) + 4 * first)
        offsets = running_total(sizes[first:last])
        out = sink.reserve(int(offsets[-1]))
        job = Concatenate(slots, slot_size, address(offsets), address(out))
        engine.run(jobs.CONCATENATE, 0, job, last - first)
