"""The kernel cache may be cold, damaged, unwritable or shared."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ptwm_hf.codec.native import cache, isa
from tests.support.files import run_code

COMMON = "ptwm_hf.codec.kernels.common"
ROUND_TRIP = """
import sys, torch, ptwm_hf
tensor = torch.arange(5000.0).bfloat16()
assert torch.equal(ptwm_hf.decode(ptwm_hf.encode(tensor)), tensor)
assert "numba" not in sys.modules and "transformers" not in sys.modules
"""


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    made = []
    monkeypatch.setenv("PTWM_HF_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "run_compiler", lambda *what: made.append(what) or f"\x7fELF{what}".encode())
    return made


def test_eight_processes_start_cold_together(tmp_path):
    environment = {"PTWM_HF_CACHE": str(tmp_path), "NUMBA_DISABLE_JIT": "1"}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: run_code(ROUND_TRIP, env=environment), range(8)))
    assert len(list(tmp_path.glob(f"*.tiered-2-{isa.default()}-*.bin"))) == 1


def test_two_kinds_of_cpu_share_a_cache(compilations):
    codes = [cache.object_code(COMMON, "0", name) for name in ("avx2", "neon", "avx2", "neon")]
    assert codes[0] == codes[2] != codes[1] == codes[3] and len(compilations) == 2


def test_damaged_code_is_never_run(compilations, tmp_path):
    code = cache.object_code(COMMON, "0", "scalar")
    (path,) = tmp_path.glob("*.bin")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert cache.object_code(COMMON, "0", "scalar") == code and len(compilations) == 2


def test_what_is_not_object_code_is_compiled_again(compilations, tmp_path):
    code = cache.object_code(COMMON, "0", "scalar")
    cache._write(*tmp_path.glob("*.bin"), b"Welcome\n" + code)
    assert cache.object_code(COMMON, "0", "scalar") == code == cache.object_code(COMMON, "0", "scalar")
    assert len(compilations) == 2


def test_a_sitecustomize_that_prints(monkeypatch, tmp_path):
    code = cache.object_code(COMMON, "0", "scalar")
    (tmp_path / "sitecustomize.py").write_text(f"print('Welcome'); open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    again = cache.run_compiler(COMMON, "0", "scalar")
    assert again[:16] == code[:16] and b"Welcome" not in again and (tmp_path / "ran").exists()


def test_no_writable_cache(compilations, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PTWM_HF_CACHE", str(tmp_path / "file/cache"))
    with pytest.warns(UserWarning, match="PTWM_HF_CACHE"):
        assert cache.object_code(COMMON, "0", "scalar")


def test_libraries_of_one_name_in_two_layouts_are_kept_apart(compilations):
    libraries = [f"ptwm_hf.layouts.{layout}.kernels" for layout in ("tiered", "levels")]
    assert len({cache.object_code(library, "bfloat16", "avx2") for library in libraries}) == 2
