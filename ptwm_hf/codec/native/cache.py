"""Object files of kernels, compiled once and kept on disk.

A file's name holds a hash of all that went into it, instruction set included, and its content is
checksummed. So a cache may be stale, damaged, shared by different CPUs or written by many processes
at once. numba's own cache offers none of that, and loading from it costs half a second.
"""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import xxhash
from filelock import FileLock

from ptwm_hf import forks
from ptwm_hf.errors import BackendUnavailableError

_CODEC = Path(__file__).resolve().parents[1]
_COMPILER = [_CODEC / name for name in ("compiler.py", "jobs.py", "native/isa.py")]
_COMPILE_SECONDS = 600
_OBJECT_FILE = (b"\x7fELF", b"\xcf\xfa\xed\xfe", b"\x64\x86", b"\x64\xaa")  # how ELF, Mach-O and COFF start


def directory() -> Path:
    if chosen := os.environ.get("PTWM_HF_CACHE"):
        return Path(chosen)
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(root), "ptwm_hf")


def object_code(library: str, variant: str, isa: str) -> bytes:
    """Return the compiled kernels of the module `library`, whose name must contain "kernels"."""
    package = library.split(".")[1]  # codec or layouts
    path = directory() / f"{library}-{variant}-{isa}-{_source_hash(package)}.bin"
    if code := _read(path):
        return code
    with contextlib.ExitStack() as stack:
        # The lock only spares the other processes the same work, so it may fail.
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), timeout=60))
        if code := _read(path):
            return code
        code = run_compiler(library, variant, isa)
        try:
            _write(path, code)
        except OSError as error:
            warnings.warn(
                f"ptwm_hf cannot cache its kernels in {path.parent} ({error.strerror}), so each process "
                "compiles them again. Set PTWM_HF_CACHE to a writable folder.",
                stacklevel=1,
            )
        return code


def run_compiler(*arguments: str) -> bytes:
    """Compile in a process of its own, so that neither the user's numba settings nor LLVM's memory linger."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    search_path = [str(_CODEC.parents[1]), *filter(None, sys.path)]
    # Our own pass optimises the linked result, so numba's would be wasted.
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(str, search_path))}
    try:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernels.o")
            command = [sys.executable, "-P", "-m", "ptwm_hf.codec.compiler", str(output), *arguments]
            done = subprocess.run(
                command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=_COMPILE_SECONDS
            )
            if not done.returncode:
                return output.read_bytes()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendUnavailableError(f"cannot run the kernel compiler: {error}") from error
    detail = done.stderr.decode(errors="replace")[-2000:]
    raise BackendUnavailableError(f"numba could not compile the kernels {arguments}: {detail}")


@functools.cache
def _source_hash(package: str) -> str:
    import llvmlite.binding

    folder = _CODEC.parent / package  # all of it, because one layout's kernels may use another's
    own = [path for path in folder.rglob("*.py") if path.stem == "jobs" or "kernels" in str(path.relative_to(folder))]
    with forks.LOCK:
        digest = xxhash.xxh3_64(f"{package} {llvmlite.__version__} {llvmlite.binding.get_process_triple()}".encode())
    for path in sorted({*own, *_CODEC.glob("kernels/*.py"), *_CODEC.glob("language/*.py"), *_COMPILER}):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:16], content[16:]
    is_whole = checksum == xxhash.xxh3_128_digest(path.name.encode() + code)
    return code if is_whole and code.startswith(_OBJECT_FILE) else None  # LLVM crashes on anything else


def _write(path: Path, code: bytes) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(xxhash.xxh3_128_digest(path.name.encode() + code) + code)
        draft.replace(path)
