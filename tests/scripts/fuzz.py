"""Coverage-guided fuzzing of the parsers, with atheris: `make fuzz`. Anything but a PtwmError is a finding.

Checksums are made to hold before parsing, or they would stop nearly every input at the door.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
import torch  # noqa: F401 (imported first, so that it is not instrumented)
import xxhash

with atheris.instrument_imports(include=["ptwm_hf"]):
    import ptwm_hf
    from ptwm_hf.checkpoint import guard
    from ptwm_hf.checkpoint.weight_sets import Index, Opener
    from ptwm_hf.codec import levels
    from ptwm_hf.codec.native.engine import Engine
    from ptwm_hf.codec.tensors import decode_in_one_call
    from ptwm_hf.container import writer
    from ptwm_hf.container.source import MemorySource
    from ptwm_hf.layouts import choice
    from ptwm_hf.utils import unpack_shape

from tests.support import tensors as t
from tests.support.files import ROOT, forged, joined, split

ENGINE, BASE, MOST = Engine.default(1), t.weights(24, 130), 1 << 18


def no_base(*arguments):
    raise ptwm_hf.PtwmError("the fuzzer follows no reference to a base model")


def blob(data):
    data = t.resealed(np.frombuffer(data, np.uint8).copy())
    parsed = t.parse(data, BASE, ENGINE)
    if parsed.size <= MOST:
        decode_in_one_call(data.ctypes.data, len(data), ENGINE)
    out = np.empty(min(parsed.size, MOST), np.uint8)
    parsed.read(0, len(out), out.ctypes.data, ENGINE)
    if parsed.is_lossy and parsed.size <= MOST:  # kept, it has to give the same values
        values = t.decode(data, engine=ENGINE).view(-1)
        kept = choice.of_blob(parsed).decode(0, len(values))
        assert not values.isfinite().all() or t.same(kept, values)


def shard(data):
    raw, _, body = data.partition(b"\0")
    if match := re.search(rb'"ptwm_hf_checksum": ?"(\w{32})"', raw):
        blank = raw.replace(match[1], b"0" * 32, 1)
        raw = blank.replace(b"0" * 32, xxhash.xxh3_128_hexdigest(blank).encode(), 1)
    opened = Opener(ENGINE, no_base).shard(MemorySource(joined(raw, body)))
    writer.original_header(opened)
    for name, spec in opened.specs.items():
        if spec.size <= MOST:
            opened.open(name).tensor()


def index(data):
    parsed = Index(MemorySource(data))
    parsed.plain({file: file for file in parsed.shards})


def config(data):
    guard.remove(guard.add(data))


def shape(data):
    with contextlib.suppress(ValueError):
        unpack_shape(data)


TARGETS = [blob, shard, index, config, shape]


def test_one(data):
    with contextlib.suppress(ptwm_hf.PtwmError):
        TARGETS[data[0] % len(TARGETS) if data else 0](data[1:])


def seeds(folder):
    yield from ((blob, t.encode(*sample).tobytes()) for sample in t.specimens(24).values())
    ptwm_hf.save_file({"w": t.weights(4, 90), "b": t.weights(2)}, folder / "plain", {"format": "pt"})
    ptwm_hf.decompress_checkpoint(folder / "plain", folder / "back")
    ptwm_hf.compress_checkpoint(folder / "back", folder / "small", ptwm_hf.PtwmConfig(lossy="rowwise"))
    bands = levels.joined([t.levels(2, 90), t.levels(6, 90, shifted=True)], (8, 90))
    ptwm_hf.save_file({"w": t.kept_levels(bands)}, folder / "levels")
    contents = [(folder / name).read_bytes() for name in ("plain", "back", "small", "levels")]
    contents.append(forged(contents[-1], calibration={"source": "text", "count": 9}))
    contents.append(forged(contents[0], index="a.json", base={"weights": "m", "repo": "a/b", "revision": "0" * 40}))
    for content in contents:
        body = split(content)[1]
        yield shard, content[8 : len(content) - len(body)] + b"\0" + body
    yield index, (ROOT / "tests/golden/v1/checkpoint/model.safetensors.index.json").read_bytes()
    yield config, guard.add(b'\xef\xbb\xbf{"model_type": "x", "transformers_weights": "y"}')


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        corpus = ROOT / "build/fuzz-corpus"
        corpus.mkdir(parents=True, exist_ok=True)
        for number, (target, data) in enumerate(seeds(Path(scratch))):
            (corpus / f"seed-{number}").write_bytes(bytes([TARGETS.index(target)]) + data)
    atheris.Setup(
        [*sys.argv, f"-artifact_prefix={ROOT}/build/", "-timeout=60", "-rss_limit_mb=4096", str(corpus)], test_one
    )
    atheris.Fuzz()
