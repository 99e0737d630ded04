"""The NEON kernels compile for aarch64 and, under qemu where it is installed, match this CPU's byte for byte."""

import ctypes
import functools
import shutil
import subprocess

import numpy as np
import pytest

import ptwm_hf
from ptwm_hf.codec.jobs import CHECKSUM, RANS_DECODE, TIER_DECODE
from ptwm_hf.codec.native import cache, isa
from ptwm_hf.codec.native import engine as engines
from ptwm_hf.codec.native.engine import Engine
from ptwm_hf.layouts.base import Matrix
from ptwm_hf.layouts.tiered.jobs import DOT
from ptwm_hf.layouts.tiered.layout import TieredLayout
from tests.support import layouts
from tests.support import tensors as t
from tests.support.files import ROOT

EMULATOR, COMPILER = shutil.which("qemu-aarch64"), shutil.which("aarch64-linux-gnu-gcc")
needs_emulator = pytest.mark.skipif(
    not (EMULATOR and COMPILER) or "neon" in isa.supported(), reason="needs qemu-user and an aarch64 gcc, on x86"
)
pytestmark = pytest.mark.xdist_group("neon")
PAGE = 4096
ADDRESS_TAKEN = 4  # by qemu itself, whose memory lies elsewhere each time


@functools.cache
def compiled(library, variant):
    return cache.run_compiler(library, str(variant), "neon", "aarch64-unknown-linux-gnu")


def emulate(program, control, attempts=3):
    process = subprocess.Popen([EMULATOR, program, str(control)], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with process:
        pages = {}
        while page := int.from_bytes(process.stdout.read(8), "little"):
            pages[page] = ctypes.string_at(page, PAGE)
            process.stdin.write(pages[page])
            process.stdin.flush()
        if attempts > 1 and not process.stdout.peek(1) and process.wait() == ADDRESS_TAKEN:
            return emulate(program, control, attempts - 1)
        for page, before in pages.items():  # only what the kernel changed: Python has used these pages since
            after = np.frombuffer(process.stdout.read(PAGE), np.uint8)
            np.copyto(engines.memory_at(page, PAGE), after, where=after != np.frombuffer(before, np.uint8))
    assert process.returncode == 0


@pytest.fixture(scope="module")
def neon(tmp_path_factory):
    folder, load = tmp_path_factory.mktemp("neon"), engines._load

    @functools.cache
    def load_emulated(kernel, variant, instructions):
        if instructions != "neon":
            return load(kernel, variant, instructions)
        library, name = kernel.library, kernel.name
        program, code = folder / f"{library}-{variant}-{name}", folder / "kernels.o"
        code.write_bytes(compiled(library, variant))
        source = ROOT / "tests/support/arm_runner.c"
        subprocess.run([COMPILER, "-static", f"-DKERNEL=ptwm_kernel_{name}", source, code, "-o", program], check=True)
        return functools.partial(emulate, program)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines, "_load", load_emulated)
        yield Engine("neon", 1)


def swept(*values):
    """A case for `make sweep`, since it needs yet another library compiled."""
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.parametrize(
    ("kernel", "variant"), [(CHECKSUM, 0), (TIER_DECODE, 2), (RANS_DECODE, 2), swept(DOT, "bfloat16")]
)
def test_it_compiles(kernel, variant):
    code = compiled(kernel.library, variant)
    assert code[:4] == b"\x7fELF" and code[18] == 183  # EM_AARCH64


@needs_emulator
@pytest.mark.parametrize("name", ["tiered", "rans-grid", *map(swept, ["tiered-float32", "rans", "sparse"])])
def test_the_same_bytes(neon, name):
    tensor, recipe, _ = t.specimens(270, 131)[name]
    blob = t.encode(tensor, recipe)
    assert np.array_equal(t.encode(tensor, recipe, engine=neon), blob)
    assert t.same(t.decode(blob, engine=neon), tensor)


@needs_emulator
def test_the_same_shortcut(neon, monkeypatch):
    blob = ptwm_hf.encode(t.weights(300, 128))
    monkeypatch.setattr(Engine, "default", lambda threads=None: neon)
    assert t.same(ptwm_hf.decode(blob), t.weights(300, 128))


@needs_emulator
@pytest.mark.sweep
def test_the_same_products(neon, monkeypatch):
    layout, x = TieredLayout.encode(t.weights(300, 128)), t.weights(3, 128, seed=1)

    def products():
        return [layouts.product(layout, Matrix(0, 128, 300, True), rows, None) for rows in (x, x[:1])]

    expected = products()
    monkeypatch.setattr(Engine, "default", lambda threads=None: neon)
    assert all(map(t.same, products(), expected))
