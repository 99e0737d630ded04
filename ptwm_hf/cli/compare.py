"""`compare`: our methods beside general compressors, on a sample of the weights. `info` estimates from the same."""

import contextlib
import gzip
import importlib.util
import lzma
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import zstandard

from ptwm_hf import progress
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.tensors import decode, encode
from ptwm_hf.cli import output
from ptwm_hf.cli.output import Report
from ptwm_hf.codec.recipe import METHODS
from ptwm_hf.codec.tensors import bytes_of, dtype_of, element_of
from ptwm_hf.container.shard import Shard
from ptwm_hf.errors import BackendUnavailableError, PtwmError, printable

_PIECES, _PIECE_BYTES = 32, 512 << 10  # of a sample
_SECONDS, _MAX_PASSES = 0.3, 20  # a pass is repeated until either is reached, and the fastest counts


class _Piece(NamedTuple):
    """Some whole rows of a tensor."""

    tensor: torch.Tensor
    stands_for: int  # bytes of the checkpoint


class _Codec(NamedTuple):
    """A compressor. `prepare` turns a tensor into what `encode` takes."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    prepare: Callable[[torch.Tensor], Any] = lambda tensor: bytes_of(tensor).tobytes()  # which is not timed


def report(location: Location) -> Report:
    """Measure each compressor on a sample of the checkpoint."""
    pieces, threads = _sample(location.open("headers").shards), location.threads or 1
    if not pieces:
        raise PtwmError(f"{location.name}: it has no weights to sample")
    codecs, size = _codecs(threads, pieces), sum(piece.tensor.nbytes for piece in pieces)
    results = []
    with progress.of_bytes("Comparing", size * len(codecs)) as advance:
        for name, codec in codecs.items():
            results.append(_measure(name, codec, pieces))
            advance(size)
    return {
        "source": location.name,
        "sample_bytes": size,
        "threads": threads,
        "entropy_floor": _ratio(pieces, [_entropy_bytes(piece.tensor) for piece in pieces]),
        "methods": results,
    }


def estimate_ratio(shards: Sequence[Shard], threads: int | None) -> float:
    """Estimate the size of the shards once compressed, over their plain size."""
    pieces = _sample(shards)
    return _ratio(pieces, [min(len(encode(piece.tensor, threads=threads)), piece.tensor.nbytes) for piece in pieces])


def render(found: Report) -> None:
    """Print the report as a table."""
    output.line(
        f"A sample of {output.size(found['sample_bytes'])} from {found['source']}, on {found['threads']} thread(s)"
    )
    rows = [
        (m["name"], f"{m['ratio']:.3f}", f"{m['encode_mb_s']:,.0f}", f"{m['decode_mb_s']:,.0f}")
        for m in found["methods"]
    ]
    output.table(
        ("Method", "Ratio", "Encode MB/s", "Decode MB/s"),
        [*rows, ("entropy floor", f"{found['entropy_floor']:.3f}", "", "")],
    )
    output.line()
    output.line("The floor is for values coded one by one; row scales and repetition can beat it.")


def check_chart(path: Path, force: bool) -> None:
    """Raise if the chart could not be written. That should show before the measuring, not after it."""
    if importlib.util.find_spec("matplotlib") is None:
        raise BackendUnavailableError("--plot needs matplotlib; install ptwm-hf[plot]")
    if path.expanduser().exists() and not force:
        raise PtwmError(f"{path}: it already exists; pass --force to replace it")


def draw_chart(report: Report, path: Path) -> None:
    """Draw the report's sizes and speeds as bars, into the file `path`."""
    from matplotlib.figure import Figure

    methods = report["methods"][::-1]
    names = [method["name"] for method in methods]
    colours = ["#e8590c" if name.startswith("ptwm") else "#868e96" for name in names]
    figure = Figure(figsize=(10, 1.3 + 0.35 * len(names)), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    columns = [
        ("ratio", "Size (smaller is better)", "{:.3f}"),
        ("decode_mb_s", "Decode, MB/s", "{:,.0f}"),
        ("encode_mb_s", "Encode, MB/s", "{:,.0f}"),
    ]
    for panel, (key, title, style) in zip(panels, columns, strict=True):
        panel.bar_label(panel.barh(names, [method[key] for method in methods], color=colours), fmt=style, padding=3)
        panel.set_title(title, loc="left", fontsize=10)
        panel.margins(x=0.2)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].axvline(report["entropy_floor"], color="black", linestyle=":", linewidth=1)
    panels[0].set_xlabel("dotted: order-0 entropy", fontsize=8)
    figure.suptitle(printable(f"{report['source']}, {report['threads']} thread(s)"), parse_math=False)
    figure.savefig(path.expanduser(), dpi=130)


def _sample(shards: Sequence[Shard]) -> list[_Piece]:
    """Read pieces from evenly spaced places of the checkpoint. A small checkpoint is read whole."""
    tensors = [(shard, name, spec) for shard in shards for name, spec in shard.specs.items() if spec.size]
    total = sum(spec.size for _, _, spec in tensors)
    pieces, bytes_before = [], 0
    for shard, name, spec in tensors:
        columns = spec.shape[-1] if spec.shape and spec.shape[-1] * spec.element.size <= _PIECE_BYTES else 1
        row_bytes = columns * spec.element.size
        if total <= _PIECES * _PIECE_BYTES:
            starts, length, spacing = [0], spec.size, spec.size
        else:
            length, spacing = min(_PIECE_BYTES // row_bytes * row_bytes, spec.size), total // _PIECES
            first_place = (spacing // 2 - bytes_before) % spacing
            places = range(first_place, spec.size, spacing)
            starts = [min(place // row_bytes * row_bytes, spec.size - length) for place in places]
        for start in starts:
            data = torch.from_numpy(shard.open(name).read_bytes(start, start + length))
            pieces.append(_Piece(data.view(dtype_of(spec.element)).view(-1, columns), spacing))
        bytes_before += spec.size
    return pieces


def _ratio(pieces: list[_Piece], sizes: list[float]) -> float:
    """Return the whole checkpoint's ratio, from the compressed size of each piece."""
    if not pieces:
        return 1.0
    stored = math.fsum(size / piece.tensor.nbytes * piece.stands_for for piece, size in zip(pieces, sizes, strict=True))
    return stored / sum(piece.stands_for for piece in pieces)


def _measure(name: str, codec: _Codec, pieces: list[_Piece]) -> Report:
    """Time one compressor on the sample, and check that it gives the same bytes back."""
    tensors = [piece.tensor for piece in pieces]
    blobs, encode_seconds = _fastest_pass(codec.encode, codec.prepare, tensors)
    results, decode_seconds = _fastest_pass(codec.decode, lambda blob: blob, blobs)
    for tensor, result in zip(tensors, results, strict=True):
        restored = result if isinstance(result, bytes) else bytes_of(result).tobytes()
        if restored != bytes_of(tensor).tobytes():
            raise PtwmError(f"{name} did not give the sample back exactly")
    megabytes = sum(tensor.nbytes for tensor in tensors) / 1e6
    return {
        "name": name,
        "ratio": _ratio(pieces, [len(blob) for blob in blobs]),
        "encode_mb_s": megabytes / encode_seconds,
        "decode_mb_s": megabytes / decode_seconds,
    }


def _codecs(threads: int, pieces: list[_Piece]) -> dict[str, _Codec]:
    """Return the compressors that are installed and take this sample, by name."""
    codecs = {
        f"ptwm {method}": _Codec(
            partial(encode, method=method, threads=threads), partial(decode, threads=threads), torch.clone
        )
        for method in METHODS
    }
    with contextlib.suppress(ImportError):
        zipnn = importlib.import_module("zipnn")
        if all(piece.tensor.dtype in (torch.bfloat16, torch.float16, torch.float32) for piece in pieces):
            codecs["ZipNN"] = _Codec(  # it overwrites its input
                lambda piece: zipnn.ZipNN(input_format="torch", threads=threads).compress(piece),
                lambda blob: zipnn.ZipNN(input_format="torch", threads=threads).decompress(blob),
                torch.clone,
            )
    return codecs | {
        "zstd": _Codec(zstandard.compress, zstandard.decompress),
        "gzip": _Codec(partial(gzip.compress, compresslevel=6), gzip.decompress),
        "lzma": _Codec(lzma.compress, lzma.decompress),
    }


def _fastest_pass(
    work: Callable[[Any], Any], prepare: Callable[[Any], Any], inputs: list[Any]
) -> tuple[list[Any], float]:
    """Return the result of `work` for each input, and the seconds that the fastest pass over them took."""
    work(prepare(inputs[0]))  # any loading or compiling
    times: list[float] = []
    while sum(times) < _SECONDS and len(times) < _MAX_PASSES:
        given, start = list(map(prepare, inputs)), time.perf_counter()
        results = [work(item) for item in given]
        times.append(time.perf_counter() - start)
    return results, min(times)


def _entropy_bytes(tensor: torch.Tensor) -> float:
    """Return the order-0 entropy of the top 16 bits of each word, plus that of each lower byte."""
    word_bytes = element_of(tensor.dtype).word
    words = bytes_of(tensor).reshape(-1, word_bytes)  # little-endian
    if word_bytes == 1:
        fields = [words[:, 0]]
    else:
        top = (words[:, -1].astype(int) << 8) | words[:, -2]
        fields = [*words[:, :-2].T, top]
    bits = 0.0
    for field in fields:
        counts = np.bincount(field)
        counts = counts[counts > 0]
        bits += float(counts @ np.log2(len(words) / counts))
    return bits / 8
