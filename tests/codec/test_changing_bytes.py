"""A tiered blob in a mapped file may change at any moment. No kernel then leaves the blob or its buffers."""

import contextlib
import copy
import functools
import mmap
import os
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from ptwm_hf import CorruptCheckpointError
from ptwm_hf.codec.jobs import TIER_BLOCK
from ptwm_hf.codec.native import engine as engines
from ptwm_hf.codec.native import isa
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.codec.tensors import decode_in_one_call
from ptwm_hf.layouts.base import Matrix
from ptwm_hf.layouts.tiered.layout import LANES, TieredLayout, orders
from tests.support import layouts
from tests.support import tensors as t
from tests.support.guards import between_guards, guarded, room_for

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
ROWS, COLUMNS = 75, 448  # a block, and 13 groups of another
WRITER = """
import mmap, os, sys
start, stop, parent = map(int, sys.argv[2:])
memory = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)
versions = [memory[start:stop], b"\\xff" * (stop - start), memory[start:stop], bytes(stop - start)]
print(flush=True)
while os.getppid() == parent:
    for version in versions * 1000:
        memory[start:stop] = version
"""


@pytest.fixture(params=isa.supported())
def engine(request, monkeypatch):
    """Every buffer that a kernel gets ends at a guard."""
    memory = functools.cache(guarded)

    def tensor(shape, dtype):
        return torch.from_numpy(memory(torch.Size(shape).numel() * dtype.itemsize)).view(dtype).view(shape)

    monkeypatch.setattr(isa, "default", lambda: request.param)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(engines, "workspace", lambda name, size: memory(size).ctypes.data)
    monkeypatch.setattr("ptwm_hf.codec.tensors.allocate", tensor)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda x, shape: tensor(shape, x.dtype))
    monkeypatch.setattr(torch.Tensor, "new_zeros", lambda x, shape, dtype: tensor(shape, dtype).zero_())
    return Engine(request.param, 1)


def mapped(path, data, flush_with_end):
    """`data` in a read-only mapping of a file, and where it starts in that file."""
    room = room_for(len(data))
    start = room - mmap.PAGESIZE - len(data) if flush_with_end else mmap.PAGESIZE
    path.write_bytes((bytes(start) + data.tobytes()).ljust(room, b"\0"))
    with path.open("rb") as file:
        return between_guards(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), len(data), flush_with_end), start


def kernels(layout, blocks, engine):
    """A call for each kernel that reads the stream. `blocks` holds the blocks alone: not a byte more is there."""
    layout = copy.copy(layout)
    layout.data = engines.memory_at(blocks.ctypes.data - int(layout.parsed.root.offsets[0]), 1)
    out, count = torch.empty(0, dtype=layout.dtype).new_empty((layout.numel,)), layout.numel

    def vectors(batch, size):
        values = t.weights(batch, size, dtype=layout.dtype)
        return torch.from_numpy(guarded(values.nbytes)).view(values.dtype).view(batch, size).copy_(values)

    def decode(start):
        layout.decode(start, count, out[start:])
        return out[start:]

    calls = [functools.partial(decode, start) for start in (0, 20_001)]
    if engine.isa == "scalar":
        return calls
    whole, odd = Matrix(0, COLUMNS, ROWS, True), Matrix(count - 301 * 70, 301, 70, True)
    later = Matrix(9 * COLUMNS, COLUMNS, ROWS - 9, True)
    for matrix, batch in ((whole, 1), (later, 8), (odd, 2), (Matrix(0, ROWS, COLUMNS, False), 2)):
        calls.append(functools.partial(layouts.product, layout, matrix, vectors(batch, matrix.inputs), None))
    for order in set(orders(layout.dtype, engine.isa)) - {LANES}:
        calls.append(functools.partial(layouts.product, layout, whole, vectors(order // 512, COLUMNS), None, order))
    return calls


def outcome(call):
    try:
        result = call()
    except CorruptCheckpointError:
        return "refused"
    return result if result is None else t.raw(result)


def tiers_of(node, block):
    """Where a block's tiers start and end, counted from the first block."""
    words = min(TIER_BLOCK, node.length - block * TIER_BLOCK)
    start, stop = (int(offset - node.offsets[0]) for offset in node.offsets[block : block + 2])
    return start + -(-words // 64) * 8 * node.fields.raw_bits, stop


@contextlib.contextmanager
def being_rewritten(path, start, stop):
    command = [sys.executable, "-S", "-c", WRITER, path, str(start), str(stop), str(os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline()
            yield
        finally:
            writer.kill()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("flush_with_end", [True, False])
def test_changed_after_verification(engine, dtype, flush_with_end, tmp_path):
    layout, random = TieredLayout.encode(t.weights(ROWS, COLUMNS, dtype=dtype)), np.random.default_rng(0)
    node = layout.parsed.root
    original = layout.data[node.offsets[0] : node.offsets[-1]]
    blocks, start = mapped(tmp_path / "blob", original, flush_with_end)
    calls, file = kernels(layout, blocks, engine), np.memmap(tmp_path / "blob", np.uint8, "r+", start, len(blocks))
    assert outcome(calls[0]) == t.raw(t.weights(ROWS, COLUMNS, dtype=dtype))
    refusals = 0
    for _ in range(60):
        file[:] = original
        at = random.integers(*tiers_of(node, random.integers(2)))
        file[at : at + random.choice([1, 16, 600, 20_000])] = random.choice([0, 255, random.integers(256)])
        refusals += [outcome(call) for call in calls].count("refused")
    assert refusals


@pytest.mark.parametrize("block", [0, 1])
def test_changed_while_a_kernel_runs(engine, block, tmp_path):
    """Another process turns all codes into escapes, and back, and into no escapes, as fast as it can."""
    layout = TieredLayout.encode(t.weights(ROWS, COLUMNS))
    node = layout.parsed.root
    blocks, start = mapped(tmp_path / "blob", layout.data[node.offsets[0] : node.offsets[-1]], True)
    calls = kernels(layout, blocks, engine)
    right, missed = [outcome(call) for call in calls], 0
    with being_rewritten(tmp_path / "blob", *(start + at for at in tiers_of(node, block))):
        for call, expected in zip(calls, right, strict=True):
            deadline = time.monotonic() + 1
            # A wrong result that was not refused: the counts added up, and were others when they were derived again.
            while (is_unstruck := outcome(call) in (expected, "refused")) and time.monotonic() < deadline:
                pass
            missed += is_unstruck
    if missed:
        pytest.skip(f"in {missed} of {len(calls)} kernels the writer, which needs a free core, never struck in time")


def test_the_shortcut_reads_changing_block_sizes(engine, tmp_path):
    layout = TieredLayout.encode(t.weights(ROWS, COLUMNS))
    blob, start = mapped(tmp_path / "blob", layout.data, True)
    sizes = start + int(layout.parsed.root.offsets[0]) - 8
    results = []
    with being_rewritten(tmp_path / "blob", sizes, sizes + 8):
        while len(results) < 2000 or len(set(results)) < 2:
            results.append(outcome(lambda: decode_in_one_call(blob.ctypes.data, len(blob), engine)))
    assert set(results) == {None, t.raw(t.weights(ROWS, COLUMNS))}
