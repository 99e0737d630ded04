"""A blob: one tensor, self-describing and checksummed.

magic | version | method | dtype | rank | shape | root node | padding | page checksums
"""

import struct
from collections.abc import Callable

import numpy as np
import torch

from ptwm_hf import limits
from ptwm_hf.codec import pages
from ptwm_hf.codec.encoder import Encoder
from ptwm_hf.codec.levels import Levels
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes import lossy
from ptwm_hf.codec.nodes.delta import Unchanged
from ptwm_hf.codec.nodes.lossy import Calibrated
from ptwm_hf.codec.nodes.node import NODE_HEADER, UNSIGNED, BaseWeight, Cursor, Root, Sink
from ptwm_hf.codec.recipe import METHODS, Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.dtypes import BY_CODE, BY_NAME, ElementType
from ptwm_hf.errors import UPGRADE, CorruptCheckpointError, UnsupportedFormatError

MAGIC = b"\x89PHF"
VERSIONS = (1, 2)
FOREIGN_MAGIC = b"\x89PTW"
_HEADER = struct.Struct("<4sBBBB")
_ALIGNMENT = 8  # of a blob's size, so that plain tensors after it in a file stay aligned
MAX_PADDING = 16  # exclusive


def check_magic(head: bytes) -> None:
    """Tell foreign and newer blobs from damaged ones, before their checksums are looked for."""
    if head[:4] == FOREIGN_MAGIC:
        raise UnsupportedFormatError("this blob was made by the ptwm package; decode it with that package")
    if head[:4] != MAGIC or len(head) < 5:
        raise CorruptCheckpointError("this is not a ptwm_hf blob, or its first bytes are damaged")
    if head[4] not in VERSIONS:
        raise UnsupportedFormatError(f"the blob has format version {head[4]}: {UPGRADE}")


def parse_header(head: bytes) -> tuple[str, ElementType, tuple[int, ...], int]:
    """Return the method, the element type, the shape, and the decoded size in bytes."""
    check_magic(head)
    _, _, method, code, rank = _HEADER.unpack_from(head.ljust(_HEADER.size))
    limits.check("the rank", rank, limits.RANK)
    if _HEADER.size + 8 * rank > len(head):
        raise CorruptCheckpointError("the compressed data ends early")
    if method >= len(METHODS) or code not in BY_CODE:
        raise UnsupportedFormatError(f"the blob has an unknown method or dtype ({method}, {code}): {UPGRADE}")
    element, shape = BY_CODE[code], struct.unpack_from(f"<{rank}Q", head, _HEADER.size)
    return METHODS[method], element, shape, limits.element_count(shape, element.size) * element.size


def _no_base() -> BaseWeight:
    raise CorruptCheckpointError("the blob is a difference from a base model; read it through its checkpoint")


class Blob:
    """A parsed blob. Parsing checks every size, and reads only headers and block indexes."""

    def __init__(self, body: pages.Pages, find_base: Callable[[], BaseWeight] = _no_base) -> None:
        head = body.fetch(0, min(body.size, _HEADER.size + 8 * limits.RANK)).tobytes()
        self.pages = body
        self.method, self.element, self.shape, self.size = parse_header(head)
        start = _HEADER.size + 8 * len(self.shape)
        cursor = Cursor(body, start, body.size, Root(self.element, self.shape, find_base))
        self.root = cursor.node(self.size, self.element.size)
        if head[4] != self.root.VERSION:
            raise UnsupportedFormatError(f"format {head[4]} has no root node of kind {self.root.KIND}: {UPGRADE}")
        if body.size - cursor.at >= MAX_PADDING:
            raise CorruptCheckpointError("the blob has bytes left over")

    @property
    def needs_base(self) -> bool:
        return isinstance(self.root, Unchanged)

    @property
    def is_lossy(self) -> bool:
        return isinstance(self.root, lossy.Lossy | Calibrated)

    def levels(self, engine: Engine) -> Levels | None:
        """Return the levels and scales of a calibrated or fixed-point tensor."""
        return self.root.levels(engine) if isinstance(self.root, Calibrated | lossy.FixedPoint) else None

    def remember_steps(self, steps: StepBook, engine: Engine) -> None:
        if isinstance(self.root, Calibrated):
            self.root.remember_steps(steps, engine)

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        """Decode bytes `start` to `stop` of the tensor to the address `out`."""
        if not 0 <= start <= stop <= self.size or (start | stop) % self.element.size:
            raise IndexError(f"bytes {start} to {stop} are not whole elements of a tensor of {self.size} bytes")
        if stop > start:
            self.root.read(start, stop, out, engine)


def parse_bytes(data: np.ndarray, engine: Engine) -> Blob:
    """Parse a blob of unknown origin, without copying it."""
    check_magic(data[:5].tobytes())
    return Blob(pages.MemoryPages(data, engine))


def largest_size(size: int, rank: int) -> int:
    """Return the most that the blob of a tensor of `size` bytes takes."""
    return pages.sealed_size(_HEADER.size + 8 * rank + NODE_HEADER.size + size + MAX_PADDING)


def encode_bytes(
    data: np.ndarray,
    element: ElementType,
    shape: tuple[int, ...],
    recipe: Recipe,
    engine: Engine,
    base: BaseWeight | None = None,
) -> np.ndarray:
    """Make the blob of a tensor whose bytes are `data`."""
    try:
        limits.element_count(shape, element.size)
    except CorruptCheckpointError as error:
        raise ValueError(f"cannot encode this tensor: {error}") from None
    if recipe.steps and lossy.applies(element, shape):
        values = torch.frombuffer(data.data, dtype=lossy.FLOATS[element.name]).view(shape)
        if levels := recipe.steps.find(values):
            return encode_levels(levels, engine)
    sink = _start_blob(1, recipe.method, element, shape, len(data))
    Encoder(recipe, engine).write_root(sink, data.view(UNSIGNED[element.word]), element, shape, base)
    return _finish_blob(sink, engine)


def encode_levels(levels: Levels, engine: Engine) -> np.ndarray:
    """Make the blob that holds exactly these levels. The same levels give the same bytes."""
    element = BY_NAME[str(levels.dtype).removeprefix("torch.")]
    if levels.fixed_point:
        data = torch.cat([band.values(levels.dtype) for band in levels.bands()]).view(-1).view(torch.uint8).numpy()
        recipe = Recipe("huffman", "fixed_point", levels.fixed_point, already_rounded=True)
        return encode_bytes(data, element, levels.shape, recipe, engine)
    # The sink grows by bands. Room for all would be twice the plain tensor, which a limit such as `ulimit -d` counts.
    room = Calibrated.largest_band(levels.heights[0], levels.columns) + 16
    sink = _start_blob(Calibrated.VERSION, "rans", element, levels.shape, room)
    Encoder(Recipe(), engine).write_levels(sink, levels)
    return _finish_blob(sink, engine)


def _start_blob(version: int, method: str, element: ElementType, shape: tuple[int, ...], most: int) -> Sink:
    """Make a sink that holds the header, with room for a root of `most` bytes."""
    sink = Sink(largest_size(most, len(shape)))
    sink.write(_HEADER.pack(MAGIC, version, METHODS.index(method), element.code, len(shape)))
    sink.write(struct.pack(f"<{len(shape)}Q", *shape))
    return sink


def _finish_blob(sink: Sink, engine: Engine) -> np.ndarray:
    """Pad the body, and add its checksums."""
    body = sink.size
    while pages.sealed_size(body) % _ALIGNMENT:
        body += 1
    blob = sink.buffer
    blob.resize(pages.sealed_size(body), refcheck=False)  # mostly shrinks in place; no view of it is used again
    blob[sink.size : body] = 0
    pages.seal(blob, engine)
    return blob
