"""Our keys in a shard's `__metadata__`: which tensors are blobs, and the checksums that cover the rest.

The header's checksum covers the manifest; the manifest holds one for each tensor; and a blob's covers
the blob's own page checksums. Any one of three keys marks a file as ours, so no single fault can make
its blobs pass for plain uint8 tensors.
"""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ptwm_hf import limits
from ptwm_hf.codec.pages import body_size
from ptwm_hf.codec.recipe import CALIBRATED, CALIBRATION_SOURCES, METHODS, Recipe
from ptwm_hf.container import bounded_json
from ptwm_hf.container.header import Header, Spec, is_shape
from ptwm_hf.dtypes import BY_NAME
from ptwm_hf.errors import UPGRADE, CorruptCheckpointError, UnsupportedFormatError

FORMAT_VERSIONS = ("1", "2")
FORMAT, CHECKSUM, MANIFEST = "ptwm_hf_format", "ptwm_hf_checksum", "ptwm_hf_manifest"
VECTORS = "ptwm_compressed_vectors"  # the ptwm package's convention
PARAMETERS = "total_parameters"  # without it the Hub counts a blob's bytes as parameters
RESERVED = (FORMAT, CHECKSUM, MANIFEST, VECTORS)
UNSEALED = "0" * 32
PLAIN_CHUNK = 1 << 20  # bytes of a plain tensor under one checksum
DIGITS = 16  # of one checksum
_REPO_AT_COMMIT = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*@[0-9a-f]{40}", re.ASCII)


class BaseReference(NamedTuple):
    """A base model: a Hub repo at a commit, or a local path. `weights` names its files, less the suffix."""

    weights: str
    repo: str | None = None
    revision: str | None = None
    path: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}" if self.repo else str(self.path)


@dataclass
class Manifest:
    recipe: Recipe
    base: BaseReference | None = None
    index: str | None = None  # the file name of the index that lists this shard
    original_header: str | None = None  # packed
    added_parameters: bool = False
    blobs: dict[str, Spec] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)

    def metadata(self) -> dict[str, str]:
        """Return our keys, with the header's checksum left for `seal` to fill in."""
        recipe = self.recipe
        fields = {
            "method": recipe.method,
            "lossy": recipe.lossy and {"mode": recipe.lossy, "bits": recipe.lossy_bits},
            "calibration": recipe.calibration and {"source": recipe.calibration[0], "count": recipe.calibration[1]},
            "base": self.base and {key: value for key, value in self.base._asdict().items() if value},
            "index": self.index,
            "added_parameters": self.added_parameters,
            "original_header": self.original_header,
            "checksums": " ".join(self.checksums[name] for name in sorted(self.checksums)),
        }
        vectors = {
            name: {"dtype": spec.element.name, "shape": json.dumps(spec.shape)} for name, spec in self.blobs.items()
        }
        return {
            FORMAT: version(recipe),
            CHECKSUM: UNSEALED,
            VECTORS: bounded_json.compact(vectors),
            MANIFEST: bounded_json.compact({key: value for key, value in fields.items() if value}),
        }


def version(recipe: Recipe) -> str:
    """Return the lowest format version that holds what the recipe makes."""
    return "2" if recipe.lossy == CALIBRATED else "1"


def is_ours(metadata: dict[str, str] | None) -> bool:
    return any(key in (metadata or ()) for key in (FORMAT, CHECKSUM, MANIFEST))


def seal(raw_header: bytes) -> bytes:
    """Fill in the header's own checksum."""
    return raw_header.replace(UNSEALED.encode(), xxhash.xxh3_128_hexdigest(raw_header).encode(), 1)


def blob_checksum(blob: np.ndarray) -> str:
    """Return the checksum of a blob's page checksums, which cover the rest of it."""
    return checksum(blob[body_size(len(blob)) :])


def plain_checksums(data: np.ndarray) -> str:
    return "".join(checksum(data[at : at + PLAIN_CHUNK]) for at in range(0, len(data), PLAIN_CHUNK))


def checksum(data: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(data.data)


def parse(header: Header, raw: bytes) -> Manifest:
    """Parse and validate our keys in `header`, whose bytes are `raw`."""
    metadata = header.metadata or {}
    if FORMAT in metadata and metadata[FORMAT] not in FORMAT_VERSIONS:
        raise UnsupportedFormatError(f"the file has format version {metadata[FORMAT][:20]!r}: {UPGRADE}")
    if not all(key in metadata for key in RESERVED):
        raise CorruptCheckpointError("part of the ptwm metadata is missing; the header is damaged")
    fields = bounded_json.parse_object(_utf8(metadata[MANIFEST]), "the manifest")
    recipe = _recipe(fields)
    if metadata[FORMAT] != version(recipe):
        raise UnsupportedFormatError(f"the file's content is unknown in format version {metadata[FORMAT]}: {UPGRADE}")
    stated = metadata[CHECKSUM]
    if len(stated) != 32 or xxhash.xxh3_128_hexdigest(raw.replace(_utf8(stated), UNSEALED.encode(), 1)) != stated:
        raise CorruptCheckpointError("checksum mismatch in the header; it is damaged or was edited")

    sums = (_optional(fields, "checksums", str) or "").split(" ") if header.entries else []
    blobs, index = parse_vectors(metadata[VECTORS]), _optional(fields, "index", str)
    if len(sums) != len(header.entries):
        raise CorruptCheckpointError("the manifest does not have one checksum for each tensor")
    check_vectors(blobs, header)
    return Manifest(
        recipe,
        _base(_optional(fields, "base", dict)),
        index and inside_name(index),
        _optional(fields, "original_header", str),
        bool(fields.get("added_parameters")),
        blobs,
        dict(zip(sorted(header.entries), sums, strict=True)),
    )


def parse_vectors(text: str) -> dict[str, Spec]:
    """Parse the types and shapes in a `*_compressed_vectors` value, which ptwm and ZipNN write too."""
    specs, shapes = {}, {}
    for name, value in bounded_json.parse_object(_utf8(text), "the list of compressed tensors").items():
        dtype, shape = (value.get("dtype"), value.get("shape")) if isinstance(value, dict) else (None, None)
        if type(dtype) is not str or type(shape) is not str:
            raise CorruptCheckpointError(f"tensor {name[:200]!r}: its dtype or shape is missing")
        if dtype not in BY_NAME:
            raise UnsupportedFormatError(f"tensor {name[:200]!r}: its dtype {dtype[:40]!r} is unknown: {UPGRADE}")
        if (dtype, shape) not in shapes:
            try:
                shapes[dtype, shape] = Spec.of(BY_NAME[dtype], _shape(shape, BY_NAME[dtype].size))
            except CorruptCheckpointError as error:
                raise CorruptCheckpointError(f"tensor {name[:200]!r}: {error}") from None
        specs[name] = shapes[dtype, shape]
    limits.check("the decoded size of the file", sum(spec.size for spec in specs.values()), limits.FILE_BYTES)
    return specs


def check_vectors(blobs: dict[str, Spec], header: Header) -> None:
    for name in blobs:
        entry = header.entries.get(name)
        if entry is None or entry.spec.tag != "U8" or len(entry.spec.shape) != 1:
            raise CorruptCheckpointError(f"tensor {name[:200]!r} is listed as compressed, but is not a blob")


def inside_name(name: object) -> str:
    """Return `name`, if it is a relative path that cannot leave its folder on any system."""
    parts = name.split("/") if isinstance(name, str) else [""]
    if any(part in ("", ".", "..") or re.search(r"[\\:\0\ud800-\udfff]", part) for part in parts):
        raise CorruptCheckpointError(f"the file name {str(name)[:200]!r} leads outside the checkpoint's folder")
    return str(name)


def _shape(text: str, element_bytes: int) -> tuple[int, ...]:
    limits.check("the rank", text.count(",") + 1, limits.RANK)
    try:
        shape = json.loads(text) if text.count("[") == 1 and "{" not in text else None
    except ValueError:
        shape = None
    if shape is None or not is_shape(shape):
        raise CorruptCheckpointError("its shape is invalid")
    limits.element_count(shape, element_bytes)
    return tuple(shape)


def _recipe(fields: dict[str, Any]) -> Recipe:
    method, lossy = fields.get("method"), _optional(fields, "lossy", dict)
    if method not in METHODS:
        raise UnsupportedFormatError(f"the file uses the unknown method {str(method)[:40]!r}: {UPGRADE}")
    try:
        recipe = Recipe(method, lossy["mode"], lossy["bits"] or 0) if lossy else Recipe(method)
    except (KeyError, ValueError):
        raise UnsupportedFormatError(f"the file uses an unknown lossy mode: {UPGRADE}") from None
    if calibration := _optional(fields, "calibration", dict):
        source, count = _optional(calibration, "source", str), calibration.get("count")
        if source not in CALIBRATION_SOURCES or type(count) is not int or not 0 <= count < 1 << 63:
            raise CorruptCheckpointError("the manifest's 'calibration' is invalid")
        return replace(recipe, calibration=(source, count))
    return recipe


def _base(fields: dict[str, Any] | None) -> BaseReference | None:
    if fields is None:
        return None
    repo, revision, path = (_optional(fields, key, str) for key in ("repo", "revision", "path"))
    is_on_hub = repo and not path and _REPO_AT_COMMIT.fullmatch(f"{repo}@{revision}")
    is_local = path and not repo and not re.search("[\0\ud800-\udfff]", path)
    if not is_on_hub and not is_local:
        raise CorruptCheckpointError("the base model is neither a Hub repo at a commit nor a path")
    return BaseReference(inside_name(fields.get("weights")), repo, revision, path)


def _optional(fields: dict[str, Any], key: str, kind: type) -> Any:
    if not isinstance(fields.get(key), kind | None):
        raise CorruptCheckpointError(f"the manifest's {key!r} is invalid")
    return fields.get(key)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
