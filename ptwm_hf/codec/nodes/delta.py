"""A tensor as its difference from the same tensor of a base model.

Floats are mapped to integers that keep their order, with the base's sign made positive, so a small
change of value is a small integer. Its balanced base-256 digits are stored as one byte plane each.
How large a difference is, counted in units of the last place, depends on the base's exponent, so that
is the context of every digit; so is whether a higher digit is non-zero, which makes the lower ones noise.
"""

import struct
from collections.abc import Callable

import numpy as np
import xxhash

from ptwm_hf.codec.jobs import RANS_BLOCK
from ptwm_hf.codec.native.engine import Engine, memory_at
from ptwm_hf.codec.nodes.node import UNSIGNED, BaseWeight, Cursor, Node, Sink, windows
from ptwm_hf.codec.nodes.rans import Rans
from ptwm_hf.codec.pages import WINDOW
from ptwm_hf.dtypes import ElementType
from ptwm_hf.errors import CorruptCheckpointError

_TOP_EXPONENT = struct.Struct("<H")
_STEP = 4 * RANS_BLOCK
_CLASSES = 16

# Writes some node that holds a plane of digits, given a context for each if those were asked for.
PlaneWriter = Callable[[Sink, np.ndarray, np.ndarray | None], None]


def fingerprint(base: BaseWeight) -> bytes:
    digest = xxhash.xxh3_128()
    for start, stop in windows(0, base.size, WINDOW):
        digest.update(base.read_bytes(start, stop).data)
    return digest.digest()


class Unchanged(Node):
    """The base's tensor itself."""

    KIND = 6
    ROOT_ONLY = True

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self._find_base, self._fingerprint = cursor.root.find_base, cursor.take(16).tobytes()
        self._base: BaseWeight | None = None

    def base(self) -> BaseWeight:
        if self._base is None:
            base = self._find_base()
            if base.size != self.size or fingerprint(base) != self._fingerprint:
                raise CorruptCheckpointError(
                    f"it is stored as a difference from {base.description}, whose tensor is not the one that "
                    "it was saved against; pass the original as base_model= (--base-model)"
                )
            self._base = base
        return self._base

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        for first, last in windows(start, stop, WINDOW):
            memory_at(out + first - start, last - first)[:] = self.base().read_bytes(first, last)


class Delta(Unchanged):
    KIND = 7

    def __init__(self, cursor: Cursor, size: int, unit: int) -> None:
        super().__init__(cursor, size, unit)
        self._element = cursor.root.element
        (self._top,) = cursor.unpack(_TOP_EXPONENT)
        self._length = size // self._element.word
        self._planes = [cursor.node(self._length, 1, has_contexts=True) for _ in range(self._element.word)]

    def read(self, start: int, stop: int, out: int, engine: Engine) -> None:
        word = self._element.word
        for low, high in windows(start // word, stop // word, _STEP):
            first, last = low - low % RANS_BLOCK, min(high + -high % RANS_BLOCK, self._length)
            base = self.base().read_bytes(first * word, last * word).view(UNSIGNED[word])
            contexts, digits = _classes(base, self._element, self._top), np.zeros_like(base)
            for plane in self._planes:
                if isinstance(plane, Rans) and plane.needs_contexts:
                    digit = plane.read_with(contexts, first, engine)
                else:
                    digit = plane.words(first, last, engine)
                _mark_noise(contexts, digit)
                digits = digits << 8 | digit
            wanted = _add(base, digits, self._element)[low - first : high - first]
            memory_at(out + low * word - start, wanted.nbytes)[:] = wanted.view(np.uint8)


def write(
    sink: Sink, words: np.ndarray, element: ElementType, base: BaseWeight, write_plane: PlaneWriter, with_contexts: bool
) -> None:
    original = base.read_bytes(0, base.size).view(words.dtype)
    pin = xxhash.xxh3_128_digest(original.data)
    steps = [slice(*window) for window in windows(0, len(words), _STEP)]
    changed = [np.count_nonzero(words[step] != original[step]) for step in steps]
    if not any(changed):
        with sink.node(Unchanged.KIND):
            sink.write(pin)
        return
    # Outliers aside, the commonest exponents lie just under this one.
    sample = _exponents(original[:: len(words) // 4096 | 1], element)
    top = int(np.sort(sample)[len(sample) * 99 // 100]) + 1
    contexts = np.empty(len(words), np.uint8) if with_contexts else None
    planes = np.full((element.word, len(words)), 128, np.uint8)  # the digits of no change
    for step, count in zip(steps, changed, strict=True):
        if contexts is not None:
            contexts[step] = _classes(original[step], element, top)
        at = step if count > _STEP // 8 else step.start + np.flatnonzero(words[step] != original[step])
        planes[:, at] = _subtract(words[at], original[at], element).view(np.uint8).reshape(-1, element.word).T
    with sink.node(Delta.KIND):
        sink.write(pin + _TOP_EXPONENT.pack(top))
        for plane in planes[::-1]:
            write_plane(sink, plane, contexts)
            if contexts is not None:
                _mark_noise(contexts, plane)


def _exponents(words: np.ndarray, element: ElementType) -> np.ndarray:
    return (words << 1 >> element.mantissa + 1).astype(np.int32) if element.mantissa else np.zeros(len(words), int)


def _classes(base: np.ndarray, element: ElementType, top: int) -> np.ndarray:
    return np.clip(top - _exponents(base, element), 0, _CLASSES - 1).astype(np.uint8)


def _mark_noise(contexts: np.ndarray, digit: np.ndarray) -> None:
    contexts |= (digit != 128).view(np.uint8) * np.uint8(_CLASSES)


def _ordered(words: np.ndarray) -> np.ndarray:
    """Sign and magnitude to two's complement, and back. -0 becomes the one integer that is left over."""
    top = 8 * words.itemsize - 1
    negative = words >> top
    return (words ^ -negative >> 1) + negative | negative << top


def _bias(words: np.ndarray) -> np.ndarray:
    return np.full(words.itemsize, 128, np.uint8).view(words.dtype)


def _sign(base: np.ndarray) -> np.ndarray:
    return base & 1 << 8 * base.itemsize - 1


def _subtract(words: np.ndarray, base: np.ndarray, element: ElementType) -> np.ndarray:
    if element.mantissa:
        words, base = _ordered(words ^ _sign(base)), base ^ _sign(base)
    return words - base + _bias(base)


def _add(base: np.ndarray, digits: np.ndarray, element: ElementType) -> np.ndarray:
    if element.mantissa:
        return _ordered(digits - _bias(base) + (base ^ _sign(base))) ^ _sign(base)
    return digits - _bias(base) + base
