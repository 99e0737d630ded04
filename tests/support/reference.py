"""A slow decoder written from docs/format.md alone. It shares no code with the package."""

import json
import math
import struct

import numpy as np
import xxhash
import zstandard

# code: (element bytes, word bytes, mantissa bits)
TYPES = {1: (2, 2, 7), 2: (2, 2, 10), 3: (4, 4, 23), 4: (8, 8, 52), 5: (1, 1, 3), 6: (1, 1, 2), 7: (1, 1, 3)}
TYPES |= {8: (1, 1, 2), 20: (4, 2, 10), 21: (8, 4, 23), 22: (16, 8, 52), 23: (2, 2, 0)}
TYPES |= {first + i: (1 << i, 1 << i, 0) for first in (12, 16) for i in range(4)}
TYPES |= dict.fromkeys((9, 10, 11, *range(24, 42)), (1, 1, 0))
KINDS_SEEN = set()

CRC_TABLE = list(range(256))
for _ in range(8):
    CRC_TABLE = [value >> 1 ^ 0x82F63B78 * (value & 1) for value in CRC_TABLE]


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = CRC_TABLE[(crc ^ byte) & 255] ^ crc >> 8
    return crc ^ 0xFFFFFFFF


class Reader:
    def __init__(self, data):
        self.data, self.at = data, 0

    def bytes(self, count):
        self.at += count
        assert self.at <= len(self.data)
        return self.data[self.at - count : self.at]

    def int(self, size):
        return int.from_bytes(self.bytes(size), "little")

    def array(self, size, count):
        return np.frombuffer(self.bytes(size * count), f"<u{size}")

    def blocks(self, total, each):
        sizes = self.array(4, math.ceil(total / each))
        for number, size in enumerate(sizes.tolist()):
            block = Reader(self.bytes(size))
            yield block, number * each, min(each, total - number * each)
            assert block.at == size

    def groups(self, count, byte_planes, bit_planes):
        """`count` values, from groups of 64."""
        groups = math.ceil(count / 64)
        data = self.array(1, groups * (64 * byte_planes + 8 * bit_planes))
        data = data.reshape(groups, 64 * byte_planes + 8 * bit_planes)
        bits = np.unpackbits(data[:, 64 * byte_planes :], axis=1, bitorder="little")
        values = np.zeros((groups, 64), np.uint64)
        for plane in range(byte_planes):
            values += data[:, 64 * plane :][:, :64].astype(np.uint64) << 8 * plane
        for plane in range(bit_planes):
            values += bits[:, 64 * plane :][:, :64].astype(np.uint64) << 8 * byte_planes + plane
        return values.ravel()[:count]


class Fields:
    def __init__(self, reader):
        self.word, self.low_shift, self.low_bits, self.symbol_shift, self.symbol_bits = reader.bytes(5)
        self.high_shift, self.high_bits = reader.bytes(2)
        self.constant = reader.int(8)

    def raw(self, block, count):
        return block.groups(count, *divmod(self.low_bits + self.high_bits, 8))

    def words(self, symbols, raw):
        words = np.uint64(self.constant) + (raw % (1 << self.low_bits) << self.low_shift)
        words += symbols.astype(np.uint64) % (1 << self.symbol_bits) << self.symbol_shift
        return (words + (raw >> self.low_bits << self.high_shift)).astype(f"<u{self.word}")


def tiered(reader, size):
    fields = Fields(reader)
    widths = [width for width in reader.bytes(6) if width]
    palettes = [reader.array(1, 2**width - 1) for width in widths]
    for block, _, count in reader.blocks(size // fields.word, 32768):
        raw, symbols, waiting = fields.raw(block, count), np.zeros(count, np.uint8), np.arange(count)
        for width, palette in zip(widths, palettes, strict=True):
            codes = block.groups(len(waiting), 0, width)
            escaped = codes == 2**width - 1
            symbols[waiting[~escaped]] = palette[codes[~escaped]]
            waiting = waiting[escaped]
        if widths:
            symbols[waiting] = block.array(1, len(waiting))
        yield fields.words(symbols, raw).tobytes()


def rans(reader, size, contexts):
    fields = Fields(reader)
    length, source, tables, columns = size // fields.word, reader.int(1), reader.int(1), reader.int(4)
    halves = np.frombuffer(zstandard.decompress(reader.bytes(reader.int(4))), np.uint8).astype(np.int64)
    frequency = (halves[: 256 * tables] + 256 * halves[256 * tables :]).reshape(tables, 256)
    start = frequency.cumsum(1) - frequency
    owner = np.array([np.repeat(np.arange(256), row) for row in frequency])
    if source == 0:
        contexts = np.zeros(length, np.uint8)
    elif source == 1:
        rows = numbers(reader, length // columns, 1)
        contexts = (rows[:, None] + numbers(reader, columns, 1)).ravel()
    for block, first, count in reader.blocks(length, 131072):
        positions = block.array(4, block.int(4))
        patches, raw = block.array(fields.word, len(positions)), fields.raw(block, count)
        x, symbols = block.array(4, 64).astype(np.int64), []
        for context in np.pad(contexts[first : first + count], (0, -count % 64)).reshape(-1, 64):
            table, slot = context % tables, x % 4096
            s = owner[table, slot]
            x = frequency[table, s] * (x >> 12) + slot - start[table, s]
            low = x < 65536
            x[low] = x[low] << 16 | block.array(2, int(low.sum()))
            symbols.append((s + context) % 256)
        assert (x == 65536).all()
        words = fields.words(np.concatenate(symbols)[:count], raw)
        words[positions] = patches
        yield words.tobytes()


def sparse(reader, size):
    word = reader.int(1)
    counts = reader.array(4, math.ceil(size // word / 65536))
    kinds, words = numbers(reader, size // word, 1), np.zeros(size // word, f"<u{word}")
    words[kinds == 1] = numbers(reader, int(counts.sum()), word)
    words[kinds == 2] = 1 << 8 * word - 1
    return words.tobytes()


def difference(reader, code, base):
    _, word, mantissa = TYPES[code]
    b, sign, top = np.frombuffer(base, f"<u{word}"), 1 << 8 * word - 1, reader.int(2)
    exponent = ((b & sign - 1) >> mantissa).astype(int) if mantissa else np.zeros(len(b), int)
    d, noisy = np.zeros_like(b), np.zeros(len(b), bool)
    for place in reversed(range(word)):
        digits = numbers(reader, len(b), 1, np.clip(top - exponent, 0, 15) + 16 * noisy)
        noisy |= digits != 128
        d += digits.astype(b.dtype) - 128 << 8 * place
    if not mantissa:
        return (b + d).tobytes()
    v = (b & sign - 1) + d
    return (np.where(v & sign, -v | sign, v) ^ b & sign).tobytes()


def lossy(reader, kind, code, shape):
    bits, count = reader.int(1), math.prod(shape)
    if kind == 8:
        values = numbers(reader, count, 4).view("<i4").astype(np.float32) / np.float32(2**bits)
    else:
        bounds = [numbers(reader, count // shape[-1], TYPES[code][0]) for _ in range(2)]
        bounds = [(b.astype("<u4") << 16).view("<f4") if code == 1 else b.view(f"<f{b.itemsize}") for b in bounds]
        low, high = (bound.astype(np.float64)[:, None] for bound in bounds)
        levels, top = numbers(reader, count, 1).reshape(-1, shape[-1]), 2**bits - 1
        values = np.where(levels >= top, high, low + levels * ((high - low) / top)).astype(np.float32)
    return narrowed(values, code)


def calibrated(reader, code, shape):
    columns, band_rows, bands = reader.int(4), reader.int(4), []
    rows = math.prod(shape) // columns

    def vector(count):
        return (numbers(reader, count, 2).astype("<u4") << 16).view("<f4")

    def outer(height):
        return vector(height)[:, None] * vector(columns)

    while rows:
        has_height, shifted = divmod(reader.int(1), 2)
        height = reader.int(4) if has_height else min(band_rows, rows)
        rows -= height
        scales = outer(height)
        shifts = outer(height) if shifted else np.float32(0)
        levels = numbers(reader, height * columns, 4).view("<i4").reshape(height, columns)
        bands.append((levels.astype(np.float32) + shifts) * scales)
    return narrowed(np.concatenate(bands), code)


def narrowed(values, code):
    if code == 1:
        wide = values.view("<u4")
        return (wide + 0x7FFF + (wide >> 16 & 1) >> 16).astype("<u2").tobytes()
    with np.errstate(over="ignore"):
        return values.astype(f"<f{TYPES[code][0]}").tobytes()


def numbers(reader, count, unit, contexts=None):
    return np.frombuffer(node(reader, count * unit, unit, contexts), f"<u{unit}")


def node(outer, size, unit, contexts=None, code=None, shape=None, base=None):
    kind = outer.int(1)
    reader = Reader(outer.bytes(outer.int(8)))
    KINDS_SEEN.add(kind)
    if kind in (6, 7):
        assert reader.bytes(16) == xxhash.xxh3_128_digest(base)
    data = [
        lambda: reader.bytes(size),
        lambda: reader.bytes(unit) * (size // unit),
        lambda: b"".join(zstandard.decompress(b.bytes(len(b.data))) for b, _, _ in reader.blocks(size, 1 << 20)),
        lambda: b"".join(tiered(reader, size)),
        lambda: b"".join(rans(reader, size, contexts)),
        lambda: sparse(reader, size),
        lambda: base,
        lambda: difference(reader, code, base),
        lambda: lossy(reader, kind, code, shape),
        lambda: lossy(reader, kind, code, shape),
        lambda: calibrated(reader, code, shape),
    ][kind]()
    assert len(data) == size and reader.at == len(reader.data)
    return data


def page_sums(blob):
    return blob[len(blob) - 4 * math.ceil(len(blob) / 32772) :]


def decode_blob(blob, base=None):
    """The shape and the bytes of a blob's tensor."""
    body = blob[: -len(page_sums(blob))]
    assert page_sums(blob) == b"".join(
        struct.pack("<I", crc32c(body[at : at + 32768])) for at in range(0, len(body), 32768)
    )
    reader = Reader(body)
    magic, version, method = reader.bytes(4), reader.int(1), reader.int(1)
    assert magic == b"\x89PHF" and method in (0, 1)
    code = reader.int(1)
    shape = reader.array(8, reader.int(1)).tolist()
    assert version == (2 if body[reader.at] == 10 else 1)
    data = node(reader, math.prod(shape) * TYPES[code][0], TYPES[code][0], None, code, shape, base)
    assert len(body) - reader.at < 16 and not any(body[reader.at :]) and len(blob) % 8 == 0
    return shape, data


def decode_shard(content, base=None):
    """The bytes of each tensor of a shard. `base` has the bytes of the base model's."""
    reader = Reader(content)
    raw = reader.bytes(reader.int(8))
    header = json.loads(raw)
    metadata = header.pop("__metadata__")
    stated = metadata["ptwm_hf_checksum"]
    manifest = json.loads(metadata["ptwm_hf_manifest"])
    assert metadata["ptwm_hf_format"] == ("2" if manifest.get("lossy", {}).get("mode") == "calibrated" else "1")
    assert xxhash.xxh3_128_hexdigest(raw.replace(stated.encode(), b"0" * 32, 1)) == stated
    blobs, tensors = json.loads(metadata["ptwm_compressed_vectors"]), {}
    checksums = manifest["checksums"].split(" ")
    for name, checksum in zip(sorted(header), checksums, strict=True):
        data = content[reader.at :][slice(*header[name]["data_offsets"])]
        if name in blobs:
            assert checksum == xxhash.xxh3_64_hexdigest(page_sums(data))
            shape, data = decode_blob(data, base and base.get(name))
            assert shape == json.loads(blobs[name]["shape"])
        else:
            chunks = (data[at : at + (1 << 20)] for at in range(0, len(data), 1 << 20))
            assert checksum == "".join(map(xxhash.xxh3_64_hexdigest, chunks))
        tensors[name] = data
    return tensors
