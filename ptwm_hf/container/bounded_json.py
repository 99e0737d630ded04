"""Parses JSON from untrusted files, within the documented limits."""

import base64
import binascii
import json
import zlib
from typing import Any

import numpy as np

from ptwm_hf import limits
from ptwm_hf.container.source import Source
from ptwm_hf.errors import CorruptCheckpointError

BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_NESTING = np.zeros(256, np.int8)  # what each byte adds to the depth
_NESTING[list(b"[{")] = 1
_NESTING[list(b"]}")] = -1
_PIECE = 1 << 20  # bytes that are scanned at a time


def read(source: Source, what: str) -> bytes:
    """Read a whole JSON file. `what` names it in errors, here and below."""
    limits.check(f"the size of {what}", source.size, limits.HEADER_BYTES)
    return source.read(0, source.size).tobytes()


def parse_object(text: bytes, what: str, unique_keys: bool = True) -> dict[str, Any]:
    limits.check(f"the size of {what}", len(text), limits.HEADER_BYTES)
    _check_structure(text, what)
    try:
        value = json.loads(text.decode("utf-8-sig"), object_pairs_hook=_unique if unique_keys else None)
    except ValueError as error:
        raise CorruptCheckpointError(f"{what} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise CorruptCheckpointError(f"{what} is not a JSON object")
    return value


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def pack(data: bytes, level: int = zlib.Z_DEFAULT_COMPRESSION) -> str:
    """Turn bytes into a short JSON string: base64 of zlib."""
    return base64.b64encode(zlib.compress(data, level)).decode()


def unpack(text: str, what: str) -> bytes:
    """Undo `pack`."""
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(base64.b64decode(text, validate=True), limits.HEADER_BYTES)
    except (binascii.Error, ValueError, zlib.error) as error:
        raise CorruptCheckpointError(f"{what} is damaged ({error})") from None
    if not inflater.eof:
        raise CorruptCheckpointError(f"{what} is truncated, or above the limit of {limits.HEADER_BYTES:,} bytes")
    return data


def _check_structure(text: bytes, what: str) -> None:
    """Bound the nesting and the number of values, and so the parser's stack and memory."""
    depth = values = quotes = start = 0
    while start < len(text):
        piece = text[start : start + _PIECE]
        start += len(piece)
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            if piece.endswith(b"\\"):
                start += 1  # skip the character that it escapes
        marks = np.frombuffer(piece.translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        is_in_string = (np.cumsum(is_quote, dtype=np.uint8) + quotes % 2) % 2 == 1
        outside = marks[~is_in_string & ~is_quote]
        quotes += int(np.count_nonzero(is_quote))
        if len(outside):
            steps = _NESTING[outside]
            depths = depth + np.cumsum(steps, dtype=np.int32)
            depth = int(depths[-1])
            values += int(np.count_nonzero(steps >= 0))  # a value follows each comma and each opening bracket
            limits.check(f"the JSON depth of {what}", int(depths.max()), limits.JSON_DEPTH)
            limits.check(f"the number of JSON values in {what}", values, limits.JSON_VALUES)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise ValueError("a key appears twice")
    return result
