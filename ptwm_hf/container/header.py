"""The header of a safetensors file: one validator, for what we read and for what we write."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeGuard

from ptwm_hf import limits
from ptwm_hf.container import bounded_json
from ptwm_hf.container.source import Source
from ptwm_hf.dtypes import BY_TAG, BYTE, TAG_BITS, ElementType
from ptwm_hf.errors import CorruptCheckpointError, UnsupportedFormatError

METADATA = "__metadata__"


class Spec(NamedTuple):
    """A tensor's type and shape, as torch sees them and as a safetensors header states them."""

    element: ElementType
    shape: tuple[int, ...]
    tag: str | None
    file_shape: tuple[int, ...]

    @classmethod
    def of(cls, element: ElementType, shape: tuple[int, ...]) -> "Spec":
        if element.tag != "F4":
            return cls(element, shape, element.tag, shape)
        return cls(element, shape, "F4", (*shape[:-1], 2 * shape[-1])) if shape else cls(element, (), None, ())

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.element.size

    @property
    def is_opaque(self) -> bool:
        """torch has no such tensor, so it is carried as bytes."""
        return self.tag not in (None, self.element.tag)


class Entry(NamedTuple):
    spec: Spec
    start: int  # from the end of the header
    stop: int


class Header(NamedTuple):
    entries: dict[str, Entry]  # in the order of their data
    metadata: dict[str, str] | None
    data_start: int
    data_size: int


def read_raw(source: Source) -> bytes:
    """The header's bytes, or an error that says what the file is instead."""
    head = source.read(0, min(source.size, 256)).tobytes()
    length = int.from_bytes(head[:8], "little")
    if source.size < 8 + length or length > limits.HEADER_BYTES or length < 2:
        refuse_lookalike(head)
        if head.startswith((b"PK\x03\x04", b"\x80\x02")):
            raise UnsupportedFormatError("this is a zip or pickle file; `ptwm-hf compress` converts .bin files")
        if head[8:9] not in (b"{", b" ", b""):
            raise CorruptCheckpointError("this is not a safetensors file, or its first bytes are damaged")
        limits.check("the size of the header", length, limits.HEADER_BYTES)
        raise CorruptCheckpointError("the file is truncated: it ends inside its header")
    return source.read(8, 8 + length).tobytes()


def parse(raw: bytes) -> Header:
    limits.check("the number of tensors", raw.count(b'"data_offsets"'), limits.TENSORS)
    fields = bounded_json.parse_object(raw, "the header")
    metadata = fields.pop(METADATA, None)
    if not (metadata is None or (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values()))):
        raise CorruptCheckpointError(f"{METADATA} must map strings to strings")
    limits.check("the number of tensors", len(fields), limits.TENSORS)
    entries = sorted(((name, _entry(name, value)) for name, value in fields.items()), key=lambda pair: pair[1][1:])
    end = 0
    for name, entry in entries:
        if entry.start != end:
            raise CorruptCheckpointError(f"tensor {name!r} overlaps another, or follows a gap")
        end = entry.stop
    return Header(dict(entries), metadata, 8 + len(raw), end)


def serialise(tensors: Iterable[tuple[str, Spec, int]], metadata: dict[str, str] | None) -> bytes:
    """A header for tensors, each with its stored size, that follow one another. Padded to 8 bytes."""
    fields: dict[str, Any] = {} if metadata is None else {METADATA: metadata}
    end = 0
    for name, spec, size in tensors:
        fields[name] = {"dtype": spec.tag, "shape": spec.file_shape, "data_offsets": [end, end + size]}
        end += size
    try:
        raw = bounded_json.compact(fields).encode()
    except UnicodeEncodeError as error:
        raise UnsupportedFormatError(f"a tensor name or the metadata is not valid Unicode ({error.reason})") from None
    return raw + b" " * (-len(raw) % 8)


def is_shape(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(size) is int and 0 <= size < 1 << 63 for size in value)


def _entry(name: str, value: Any) -> Entry:
    try:
        if not isinstance(value, dict) or type(value.get("dtype")) is not str:
            raise CorruptCheckpointError("it has no dtype")
        tag, sizes, offsets = value["dtype"], value.get("shape"), value.get("data_offsets")
        if not is_shape(sizes) or not is_shape(offsets) or len(offsets) != 2:
            raise CorruptCheckpointError("its shape or offsets are invalid")
        if tag not in TAG_BITS:
            raise UnsupportedFormatError(f"its dtype {tag[:40]!r} is unknown: it is damaged, or upgrade ptwm-hf")
        size, shape = offsets[1] - offsets[0], tuple(sizes)
        if limits.element_count(shape, -(-TAG_BITS[tag] // 8)) * TAG_BITS[tag] != 8 * size:
            raise CorruptCheckpointError(f"its {size:,} bytes do not match its dtype and shape")
    except (CorruptCheckpointError, UnsupportedFormatError) as error:
        raise type(error)(f"tensor {name[:200]!r}: {error}") from None
    if TAG_BITS[tag] >= 8:
        return Entry(Spec(BY_TAG[tag], shape, tag, shape), *offsets)
    if tag == "F4" and shape[-1] % 2 == 0:
        return Entry(Spec(BY_TAG[tag], (*shape[:-1], shape[-1] // 2), tag, shape), *offsets)
    return Entry(Spec(BYTE, (size,), tag, shape), *offsets)


def refuse_lookalike(head: bytes) -> None:
    """Raise an error that names the cause, if `head` starts a kind of file that is often taken for weights."""
    text = head.removeprefix(bounded_json.BYTE_ORDER_MARK).lstrip().lower()
    if not head:
        raise CorruptCheckpointError("the file is empty; its download or save did not finish")
    if text.startswith(b"version https://git-lfs"):
        raise CorruptCheckpointError("this is a Git LFS pointer, not the weights; run `git lfs pull`")
    if text.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml")):
        raise CorruptCheckpointError("this is an HTML page, probably a server's error message; download it again")
    if head.startswith(b"GGUF"):
        raise UnsupportedFormatError("this is a GGUF file; ptwm_hf reads safetensors checkpoints")
    if head.startswith(b"ZN"):
        raise UnsupportedFormatError("this is a whole-file ZipNN archive; unpack it with the zipnn package first")
