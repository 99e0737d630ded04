"""Streams that are malformed but have valid checksums never make a kernel leave its buffers."""

import contextlib
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ptwm_hf
from ptwm_hf import PtwmError
from ptwm_hf.codec.native import engine as engines
from ptwm_hf.codec.native import isa
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.nodes import rans
from ptwm_hf.codec.nodes.tiered import Tiered
from ptwm_hf.codec.tensors import decode_in_one_call
from ptwm_hf.layouts import choice
from ptwm_hf.layouts.base import EXACT, Matrix
from ptwm_hf.layouts.tiered.layout import TieredLayout
from tests.support import layouts
from tests.support import tensors as t
from tests.support.guards import guarded

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
LARGEST = 1 << 24


@pytest.fixture
def guarded_scratch(monkeypatch):
    held = {}

    def workspace(name, size):
        held[name] = guarded(size)
        return held[name].ctypes.data

    def allocate(shape, dtype):
        size = torch.Size(shape).numel() * dtype.itemsize
        if size > LARGEST:
            raise PtwmError("too large for this test")
        return torch.from_numpy(guarded(size)).view(dtype).view(shape)

    monkeypatch.setattr(engines, "workspace", workspace)
    monkeypatch.setattr(rans, "workspace", workspace)
    monkeypatch.setattr("ptwm_hf.codec.tensors.allocate", allocate)


def exercise(data, base, engine, flush_with_end):
    """Run every kernel that reads a blob. Returns the decoded bytes."""
    blob = guarded(len(data), flush_with_end)
    blob[:] = data
    quick = decode_in_one_call(blob.ctypes.data, len(blob), engine)
    try:
        parsed = t.parse(blob, base, engine)
        size = min(parsed.size, LARGEST)
        if isinstance(parsed.root, Tiered) and 0 < parsed.size == size:
            layout = TieredLayout(parsed)
            with contextlib.suppress(PtwmError):
                choice.for_device(layout, EXACT, torch.device("cpu")).decode(0, layout.numel)
            if parsed.element.name == "bfloat16" and len(parsed.shape) == 2:
                with contextlib.suppress(PtwmError):
                    layouts.product(
                        layout, Matrix(0, parsed.shape[1], parsed.shape[0], True), t.weights(1, parsed.shape[1]), None
                    )
        out = guarded(size, flush_with_end)
        parsed.read(0, size, out.ctypes.data, engine)
    except PtwmError:
        assert quick is None, "the shortcut accepted what the parser refuses"
        raise
    assert quick is None or t.raw(quick) == out.tobytes()
    return out.tobytes()


@pytest.mark.parametrize("name", t.specimens())
@pytest.mark.parametrize("instructions", isa.supported())
def test_mutations(name, instructions, guarded_scratch, monkeypatch):
    monkeypatch.setattr(isa, "default", lambda: instructions)  # products take the default engine
    tensor, recipe, base = t.specimens(129, 256)[name]
    original, engine = t.encode(tensor, recipe, base), Engine(instructions, 1)
    assert exercise(original, base, engine, True) == t.raw(t.decode(original, base))
    places = st.integers(5, min(140, len(original) - 1)) | st.integers(5, len(original) - 1)
    edits = st.tuples(places, st.integers(0, 255) | st.sampled_from([0, 255]), st.sampled_from([1, 1, 1, 4, 900]))

    @settings(max_examples=70)
    @given(st.lists(edits, min_size=1, max_size=3), st.booleans())
    def check(changes, flush_with_end):
        blob = original.copy()
        for at, value, length in changes:
            blob[at : at + length] = value
        with contextlib.suppress(PtwmError):
            exercise(t.resealed(blob), base, engine, flush_with_end)

    check()


def test_a_block_whose_escapes_do_not_add_up_is_refused():
    blob = t.encode(t.weights(32768))
    start = int(t.parse(blob).root.offsets[0]) + 32768
    blob[start : start + 64] = 255
    with pytest.raises(ptwm_hf.CorruptCheckpointError, match="malformed"):
        ptwm_hf.decode(torch.from_numpy(t.resealed(blob)))


@pytest.mark.parametrize(
    ("at", "value"), [(4, 2), (5, 7), (6, 200), (16, 99)], ids=["version", "method", "dtype", "node"]
)
def test_what_is_newer_asks_for_an_upgrade(at, value):
    blob = t.encode(t.weights(5000))
    blob[at] = value
    with pytest.raises(ptwm_hf.UnsupportedFormatError, match="upgrade"):
        ptwm_hf.decode(torch.from_numpy(t.resealed(blob)))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_damage_in_any_page_of_a_large_blob_is_found(threads):
    blob = ptwm_hf.encode(t.weights(500_000))
    for at in [*range(200, len(blob), 16_001), *range(len(blob) - 100, len(blob))]:
        damaged = blob.clone()
        damaged[at] ^= 1
        with pytest.raises(ptwm_hf.CorruptCheckpointError):
            ptwm_hf.decode(damaged, threads=threads)
