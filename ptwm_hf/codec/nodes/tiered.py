"""The node behind method "huffman": a prefix code stored in tiers (see `kernels.tier_blocks`)."""

from array import array
from collections.abc import Sequence

import numpy as np

from ptwm_hf.codec import jobs
from ptwm_hf.codec.jobs import MAX_TIERS, MAX_WIDTH, TIER_BLOCK, TIER_ENTRY, TIER_SCRATCH
from ptwm_hf.codec.native.engine import Engine, address
from ptwm_hf.codec.nodes.blocks import FIELDS, BlockNode, Fields, kernel_masks, write_blocks
from ptwm_hf.codec.nodes.node import Cursor, Sink
from ptwm_hf.errors import CorruptCheckpointError


class BitsLost(Exception):
    """A word has bits outside the fields, which were chosen from a sample."""


class Tiered(BlockNode):
    KIND = 3
    DECODE, BLOCK, SCRATCH = jobs.TIER_DECODE, TIER_BLOCK, TIER_SCRATCH

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        fields, _, self.widths = check_code(cursor.take(FIELDS.size + MAX_TIERS).tobytes(), unit)
        super().__init__(cursor, size, unit, fields)
        self.code = _kernel_code(self.widths, cursor.take(palette_size(self.widths)).tobytes())
        self.offsets = cursor.block_offsets(self.blocks)
        self.stream = array(
            "q",
            jobs.TierStream(
                self.masks.buffer_info()[0],
                self.code.buffer_info()[0],
                len(self.widths),
                self.length,
                address(self.offsets),
            ),
        )

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        self.decode(self.stream, start, stop, out, engine)

    @classmethod
    def write(
        cls, sink: Sink, words: np.ndarray, fields: Fields, widths: Sequence[int], palette: bytes, engine: Engine
    ) -> None:
        masks, code = kernel_masks(fields, fields.word), _kernel_code(widths, palette)
        slot_size = TIER_BLOCK // 8 * (fields.raw_bits + sum(widths) + 8)

        def encode(first: int, count: int, slots: int, sizes: int) -> None:
            tables = masks.buffer_info()[0], code.buffer_info()[0], len(widths)
            job = jobs.TierEncode(*tables, address(words), len(words), first, slots, slot_size, sizes)
            if engine.run(jobs.TIER_ENCODE, fields.word, job, count, TIER_SCRATCH):
                raise BitsLost

        with sink.node(cls.KIND):
            sink.write(FIELDS.pack(*fields) + bytes(widths).ljust(MAX_TIERS, b"\0") + palette)
            write_blocks(sink, -(-len(words) // TIER_BLOCK), slot_size, encode, engine)


def check_code(header: bytes, unit: int) -> tuple[Fields, array, bytes]:
    """The fields, their masks and the tiers' widths, from the start of a node."""
    fields, widths = Fields(*FIELDS.unpack_from(header)), header[FIELDS.size :].rstrip(b"\0")
    if not all(1 <= width <= MAX_WIDTH for width in widths) or bool(widths) != bool(fields.symbol_bits):
        raise CorruptCheckpointError(f"invalid code widths {list(widths)}")
    return fields, kernel_masks(fields, unit), widths


def palette_size(widths: Sequence[int]) -> int:
    return sum((1 << width) - 1 for width in widths)


def _kernel_code(widths: Sequence[int], palette: bytes) -> array:
    code, at = array("B", bytes(TIER_ENTRY * MAX_TIERS)), 0
    with memoryview(code) as view:
        for tier, width in enumerate(widths):
            entry, size = tier * TIER_ENTRY, (1 << width) - 1
            view[entry : entry + size], view[entry + 16] = palette[at : at + size], width
            at += size
    return code
