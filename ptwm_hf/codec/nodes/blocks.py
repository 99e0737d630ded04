"""What the two entropy-coded nodes share: bit fields, and blocks that are coded independently."""

from array import array
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from ptwm_hf.codec import jobs
from ptwm_hf.codec.fields import Fields, kernel_masks
from ptwm_hf.codec.jobs import Concatenate, Decode
from ptwm_hf.codec.native.engine import Engine, address, workspace
from ptwm_hf.codec.nodes.node import Cursor, Node, running_total, windows
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.codec.sink import Sink
from ptwm_hf.errors import CorruptCheckpointError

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
