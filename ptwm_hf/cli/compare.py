"""`compare`: our methods beside general compressors, on a sample of the user's weights."""

import contextlib
import gzip
import importlib
import lzma
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import zstandard

from ptwm_hf import progress
from ptwm_hf.api.checkpoints import Location
from ptwm_hf.api.tensors import decode, encode
from ptwm_hf.cli import output, sampling
from ptwm_hf.cli.output import Report
from ptwm_hf.codec.recipe import METHODS
from ptwm_hf.codec.tensors import bytes_of, element_of
from ptwm_hf.errors import PtwmError

_SECONDS = 0.3  # a pass is repeated for about this long, and the fastest counts


class _Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]
    prepare: Callable[[torch.Tensor], Any] = lambda piece: bytes_of(piece).tobytes()


def report(location: Location) -> Report:
    pieces, threads = sampling.sample(location.open("headers").shards), location.threads or 1
    if not pieces:
        raise PtwmError(f"{location.name}: it has no weights to sample")
    codecs, size, results = _codecs(threads, pieces), sum(piece.nbytes for piece, _ in pieces), []
    with progress.of_bytes("Comparing", size * len(codecs)) as advance:
        for name, codec in codecs.items():
            blobs, encoding = _fastest(codec.encode, codec.prepare, [piece for piece, _ in pieces])
            restored, decoding = _fastest(codec.decode, lambda blob: blob, blobs)
            for (piece, _), result in zip(pieces, restored, strict=True):
                if (result if isinstance(result, bytes) else bytes_of(result).tobytes()) != bytes_of(piece).tobytes():
                    raise PtwmError(f"{name} did not give the sample back exactly")
            ratio = sampling.weighted_ratio(pieces, [len(blob) for blob in blobs])
            results.append(
                {
                    "name": name,
                    "ratio": ratio,
                    "encode_mb_s": size / encoding / 1e6,
                    "decode_mb_s": size / decoding / 1e6,
                }
            )
            advance(size)
    floor = sampling.weighted_ratio(pieces, [_entropy_bytes(piece) for piece, _ in pieces])
    return {
        "source": location.name,
        "sample_bytes": size,
        "threads": threads,
        "entropy_floor": floor,
        "methods": results,
    }


def render(found: Report) -> None:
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


def _codecs(threads: int, pieces: list[tuple[torch.Tensor, int]]) -> dict[str, _Codec]:
    codecs = {
        f"ptwm {method}": _Codec(
            partial(encode, method=method, threads=threads), partial(decode, threads=threads), torch.clone
        )
        for method in METHODS
    }
    with contextlib.suppress(ImportError):
        zipnn = importlib.import_module("zipnn")
        if all(piece.dtype in (torch.bfloat16, torch.float16, torch.float32) for piece, _ in pieces):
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


def _fastest(work: Callable[[Any], Any], prepare: Callable[[Any], Any], inputs: list[Any]) -> tuple[list[Any], float]:
    work(prepare(inputs[0]))  # any loading or compiling
    times: list[float] = []
    while sum(times) < _SECONDS and len(times) < 20:
        given, start = list(map(prepare, inputs)), time.perf_counter()
        results = [work(item) for item in given]
        times.append(time.perf_counter() - start)
    return results, min(times)


def _entropy_bytes(piece: torch.Tensor) -> float:
    """Order-0 entropy of each word's top 16 bits, plus that of each lower byte."""
    word = element_of(piece.dtype).word
    planes = bytes_of(piece).reshape(-1, word)
    fields = [planes[:, 0]] if word == 1 else [*planes[:, :-2].T, planes[:, -1].astype(int) << 8 | planes[:, -2]]
    counts = [count[count > 0] for count in map(np.bincount, fields)]
    return float(sum(count @ np.log2(len(planes) / count) for count in counts)) / 8
