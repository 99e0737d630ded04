"""Writes safetensors files one tensor at a time, compressed or plain, and decides how rounded values are kept so."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ptwm_hf import limits
from ptwm_hf.codec.blob import encode_bytes, encode_levels, largest_size
from ptwm_hf.codec.levels import Levels, reopening
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes.node import windows
from ptwm_hf.codec.pages import WINDOW, MemoryPages
from ptwm_hf.codec.recipe import CALIBRATED, Recipe
from ptwm_hf.codec.step_book import StepBook
from ptwm_hf.container import bounded_json, header, manifest
from ptwm_hf.container.header import Spec
from ptwm_hf.container.manifest import BaseReference, Manifest
from ptwm_hf.container.shard import BaseLookup, PlainShard, Shard, count_parameters, fits_in_bits, lossy_recipes
from ptwm_hf.container.stored import CodedTensor
from ptwm_hf.dtypes import BYTE
from ptwm_hf.errors import CorruptCheckpointError, PtwmError, UnsupportedFormatError, located

Advance = Callable[[int], object]  # told of each tensor's plain size once it is done

_LISTING_COST = 48  # bytes that listing a blob adds to the header, besides its name
_PACKED_AT_HIGHEST_LEVEL = "eN"  # the bytes 78 DA, in base64
# safetensors writes these types in this order, and narrower ones after them.
_SAFETENSORS_ORDER = ("U64", "I64", "F64", "C64", "F32", "U32", "I32", "BF16", "F16", "U16", "I16")


class Item(NamedTuple):
    """A tensor to write. If it is kept, `blob` holds it exactly, and `levels` are its layout's."""

    spec: Spec
    read: Callable[[], np.ndarray]
    blob: Callable[[], np.ndarray] | None = None
    levels: Levels | None = None


@dataclass(frozen=True)
class Compression:
    """How to write a compressed file, and what it records about the checkpoint that it is part of."""

    recipe: Recipe
    engine: Engine
    base: tuple[BaseReference, BaseLookup] | None = None
    index: str | None = None
    parameters: int | None = None
    original_header: bytes | None = None
    is_copy: bool = False  # the file with that header stays; see `is_copy`


def write_compressed(
    path: Path, items: Mapping[str, Item], metadata: dict[str, str] | None, how: Compression, advance: Advance
) -> str:
    """Write `items` as a compressed file. Return its checksum."""
    _check_input(items, metadata)
    if how.recipe.needs_calibration:
        raise PtwmError(f"lossy={CALIBRATED!r} has to run a model; call quantize_model(model), then save it")
    # Calibrated weights make a file lossy even if its writer never heard of them; their size is known at the end.
    is_unannounced = not how.recipe.lossy and any(map(_calibrated_levels, items.values()))
    if is_unannounced:
        how = replace(how, recipe=unannounced(how.recipe))
    metadata = dict(sorted((metadata or {}).items()))
    record = Manifest(how.recipe, how.base and how.base[0], how.index)
    if how.original_header:
        level = zlib.Z_BEST_COMPRESSION if how.is_copy else zlib.Z_DEFAULT_COMPRESSION
        record.original_header = bounded_json.pack(how.original_header, level)
    if how.parameters is not None and not how.index and manifest.PARAMETERS not in metadata:
        metadata[manifest.PARAMETERS], record.added_parameters = str(how.parameters), True
    specs = {name: item.spec for name, item in items.items()}
    order, room = _aligned_order(specs), header_room(specs, record, metadata)
    limits.check("the size of the header", room, limits.HEADER_BYTES)

    written = []
    with open(path, "wb") as file:
        file.seek(8 + room)
        for name in order:
            spec = items[name].spec
            data, is_blob = _encode(name, items[name], how)
            if is_blob:
                record.blobs[name] = spec
            record.checksums[name] = manifest.blob_checksum(data) if is_blob else manifest.plain_checksums(data)
            file.write(data.data)
            written.append((name, Spec.of(BYTE, (len(data),)) if is_blob else spec, len(data)))
            del data  # before the next tensor is read
            advance(spec.size)
        if is_unannounced:
            bits = 8 * file.tell() / sum(math.prod(spec.shape) for spec in specs.values())
            record.recipe = replace(how.recipe, lossy_bits=round(min(max(bits, 2), 8), 2))
        raw = manifest.seal(header.serialise(written, record.metadata() | metadata).ljust(room))
        parsed = header.parse(raw)
        manifest.parse(parsed, raw)  # never publish what we would refuse to read
        assert len(raw) == room and parsed.metadata
        file.seek(0)
        _write_header(file, raw)
    return parsed.metadata[manifest.CHECKSUM]


def unannounced(recipe: Recipe) -> Recipe:
    """Return the recipe for calibrated weights that come without one. Its bits hold room for the measured ones."""
    return Recipe(recipe.method, CALIBRATED, 7.99, already_rounded=True)


def header_room(specs: Mapping[str, Spec], record: Manifest, metadata: dict[str, str]) -> int:
    """Return the most bytes that the header can take. It comes first in the file, but is known last."""
    order = _aligned_order(specs)
    candidates = {name: specs[name] for name in order if _may_shrink(name, specs[name])}
    chunks = {name: max(-(-specs[name].size // manifest.PLAIN_CHUNK), 1) for name in order}
    blank = {name: "0" * manifest.DIGITS * count for name, count in chunks.items()}
    worst = [(name, *_longest_form(specs[name], name in candidates)) for name in order]
    return len(header.serialise(worst, replace(record, blobs=candidates, checksums=blank).metadata() | metadata))


def stored_size(name: str, item: Item, how: Compression) -> int:
    """Return the bytes that a tensor takes after the header."""
    return len(_encode(name, item, how)[0])


def write_plain(path: Path, shard: Shard, advance: Advance) -> None:
    """Write the plain form of `shard`: byte for byte the file that it was compressed from, if there was one."""
    with located(shard.source.name):
        raw = original_header(shard) or _plain_header(shard.specs, _aligned_order(shard.specs), shard.metadata)
        entries = header.parse(raw).entries
        if {name: entry.spec for name, entry in entries.items()} != shard.specs:
            raise CorruptCheckpointError("the original header that it records does not describe its tensors")
    with open(path, "wb") as file:
        _write_header(file, raw)
        for name in entries:
            tensor = shard.open(name)
            for start, stop in windows(0, tensor.size, 4 * WINDOW):
                file.write(tensor.read_bytes(start, stop).data)
                advance(stop - start)


def write_plain_items(path: Path, items: Mapping[str, Item], metadata: dict[str, str] | None) -> None:
    """Write the file that safetensors would, but from one tensor at a time, where it would want all at once."""
    specs = {name: item.spec for name, item in items.items()}
    ranks = {tag: rank for rank, tag in enumerate(_SAFETENSORS_ORDER)}
    order = sorted(specs, key=lambda name: (ranks.get(str(specs[name].tag), len(ranks)), name))
    raw = _plain_header(specs, order, metadata)
    with open(path, "wb") as file:
        _write_header(file, raw)
        for name in order:
            file.write(items[name].read().data)


def original_header(shard: Shard) -> bytes | None:
    """Return the header of the plain file that `shard` is, or was converted from. None if there was no such file."""
    if shard.manifest:
        packed = shard.manifest.original_header
        return bounded_json.unpack(packed, "the original header") if packed else None
    return header.read_raw(shard.source) if type(shard) is PlainShard else None


def is_copy(record: Manifest) -> bool:
    """Whether a file was converted to a copy, and so did not take the place of its original.

    The format has no field for that. A copy's original header is packed at zlib's highest level, which the first two
    bytes of a zlib stream state, and which no reader minds.
    """
    return bool(record.original_header and record.original_header.startswith(_PACKED_AT_HIGHEST_LEVEL))


def needs_calibration(asked: Recipe, shards: Iterable[Shard]) -> bool:
    """Whether `shards` have to be calibrated to meet `asked`, by their recipe or by their real size.

    Weights that changed after calibration are stored exactly under the old recipe, so they may exceed its bits.
    """
    if not asked.needs_calibration:
        return False
    lossy = lossy_recipes(shards)
    if asked.after(next(iter(lossy.values()), None)).needs_calibration:
        return True
    return not fits_in_bits(asked.lossy_bits, [shard.source.size for shard in lossy], count_parameters(lossy))


def is_partly_calibrated(shards: Iterable[Shard]) -> bool:
    """Whether calibrated files are larger than their recipe says, since they hold matrices that are not rounded."""
    lossy = lossy_recipes(shards)
    recipe = next(iter(lossy.values()), None)
    if not recipe or recipe.lossy != CALIBRATED:
        return False
    return not fits_in_bits(recipe.lossy_bits, [shard.source.size for shard in lossy], count_parameters(lossy))


def recipe_after(asked: Recipe, shards: Iterable[Shard]) -> Recipe:
    """Adapt `asked` to the values of `shards`. Rounded ones are stored at their old size, with no further error."""
    ours = {shard: shard.manifest for shard in shards if shard.manifest}
    if needs_calibration(asked, ours):
        return asked
    recipe = asked.after(next((record.recipe for record in ours.values() if record.recipe.lossy), None))
    if recipe.lossy != CALIBRATED:
        return recipe
    steps = StepBook()
    for shard, record in ours.items():
        for name in record.blobs:
            if isinstance(stored := shard.open(name), CodedTensor):
                blob = stored.load_blob()
                with stored.located:
                    blob.remember_steps(steps, shard.engine)
    return replace(recipe, steps=steps)


def stored_item(shard: Shard, name: str, recipe: Recipe) -> Item:
    """Prepare a tensor of `shard` to be written by `recipe`. A calibrated one that stays so is copied as it is."""
    spec = shard.specs[name]
    item = Item(spec, lambda: shard.open(name).read_bytes(0, spec.size))
    if recipe.lossy != CALIBRATED or not (levels := reopening(lambda: shard.open(name).levels())):
        return item

    def blob() -> np.ndarray:
        stored = shard.open(name)
        assert isinstance(stored, CodedTensor)
        pages = stored.load_blob().pages
        assert isinstance(pages, MemoryPages)
        return pages.blob

    return item._replace(blob=blob, levels=levels)


def _check_input(items: Mapping[str, Item], metadata: dict[str, str] | None) -> None:
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise TypeError("metadata must map strings to strings")
    if reserved := set(metadata or ()) & set(manifest.RESERVED):
        raise ValueError(f"the metadata keys {sorted(reserved)} are reserved")
    if not all(isinstance(name, str) and name != header.METADATA for name in items):
        raise ValueError(f"tensor names must be strings other than {header.METADATA!r}")
    if len(items) > limits.TENSORS:
        raise ValueError(f"a file holds at most {limits.TENSORS:,} tensors, not {len(items):,}")


def _aligned_order(specs: Mapping[str, Spec]) -> list[str]:
    """Order tensors with the widest elements first, so that each starts aligned."""
    return sorted(specs, key=lambda name: (-specs[name].element.size, name))


def _may_shrink(name: str, spec: Spec) -> bool:
    return spec.tag is None or (not spec.is_opaque and spec.size > 2 * _LISTING_COST + len(name))


def _longest_form(spec: Spec, may_be_blob: bool) -> tuple[Spec, int]:
    """Return a spec and a size whose header entry is at least as long as the tensor's will be."""
    if spec.tag is None:  # safetensors has no such type, so it is a blob even if that is larger
        size = largest_size(spec.size, len(spec.shape))
        return Spec.of(BYTE, (size,)), size
    forms = [Spec.of(BYTE, (spec.size,)), spec] if may_be_blob else [spec]
    return max(forms, key=lambda form: len(bounded_json.compact([form.tag, form.file_shape]))), spec.size


def _encode(name: str, item: Item, how: Compression) -> tuple[np.ndarray, bool]:
    """Return the bytes to store, and whether they are a blob."""
    spec, data = item.spec, None
    if not _may_shrink(name, spec):
        return item.read(), False
    base = how.base[1](name) if how.base else None
    if base and not base.spec.is_like(spec):
        base = None
    if how.recipe.lossy == CALIBRATED and (levels := _calibrated_levels(item)):
        blob = item.blob() if item.blob else encode_levels(levels, how.engine)
    elif item.blob and not base and how.recipe.method == "huffman" and not how.recipe.lossy:
        blob = item.blob()
    else:
        data = item.read()
        blob = encode_bytes(data, spec.element, spec.shape, how.recipe, how.engine, base)
    if spec.tag is None or len(blob) + _LISTING_COST + len(name) < spec.size:
        return blob, True
    return (item.read() if data is None else data), False


def _calibrated_levels(item: Item) -> Levels | None:
    return None if item.levels is None or item.levels.fixed_point else item.levels


def _plain_header(specs: Mapping[str, Spec], order: list[str], metadata: dict[str, str] | None) -> bytes:
    for name, spec in specs.items():
        if spec.tag is None:
            raise UnsupportedFormatError(f"tensor {name!r}: plain safetensors cannot hold {spec.element.name}")
    return header.serialise([(name, specs[name], specs[name].size) for name in order], metadata)


def _write_header(file: BinaryIO, raw: bytes) -> None:
    file.write(len(raw).to_bytes(8, "little") + raw)
