"""Tells a live saver from a dead one, and lets savers take turns, on any file system.

A saver holds a lock file with flock, which dies with it. Where a mount refuses flock, the file names its process
instead, and is touched every few seconds for the sake of other machines. No lock file is ever shared, so one that
is found dead can be removed without a race.
"""

import contextlib
import errno
import os
import random
import secrets
import socket
import stat
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import psutil

from ptwm_hf.checkpoint import disk
from ptwm_hf.checkpoint.tree import STAGING_PREFIX
from ptwm_hf.errors import PtwmError

if sys.platform != "win32":
    import fcntl

HEARTBEAT, STALE, PATIENCE = 5, 30, 60  # seconds
# The lock files of a folder's turns have a subfolder, since looking for them must not take longer in a large folder.
LOCKS = f"{STAGING_PREFIX}turns"


@contextlib.contextmanager
def holding(path: Path) -> Iterator[None]:
    """Create the lock file `path`, which `is_held` until the block ends."""
    with open(path, "xb", buffering=0) as file:
        if _flock(file, probe=False):
            yield
            return
        file.write(_holder(os.getpid(), file))
        done = threading.Event()
        threading.Thread(target=_beat, args=(path, done), daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with contextlib.suppress(OSError):
                file.truncate(0)


def is_held(path: Path, now: float) -> bool:
    """`now` is by the file system's clock, which on a network is not this machine's."""
    try:
        with open(path, "rb") as file:
            holder = file.read(1024)
            host, _, rest = holder.partition(b" ")
            if host == socket.gethostname().encode():
                return holder == _holder(int(rest.partition(b" ")[0]), file)
            if not holder and _flock(file, probe=True):
                return False
            return now - os.fstat(file.fileno()).st_mtime < STALE
    except (BlockingIOError, PermissionError):  # locked, or another user's
        return True
    except (FileNotFoundError, NotADirectoryError, ValueError, OverflowError, psutil.Error):
        return False


@contextlib.contextmanager
def folder_lock(folder: Path) -> Iterator[float]:
    """Keeps other savers out of `folder`, and yields the file system's time.

    Each announces itself before it looks for others, so of two that meet at least one steps back.
    """
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        mine = folder / LOCKS / f"{STAGING_PREFIX}{secrets.token_hex(8)}.lock"
        with contextlib.ExitStack() as stack:
            stack.callback(_withdraw, mine)
            if _announce(mine, stack) and (now := _time_if_alone(mine)) is not None:
                yield now
                return
        time.sleep(random.SystemRandom().uniform(0.01, 0.1))  # ranks often share a seed
    raise PtwmError(f"{folder}: a save is running there; try again when it has finished")


def has_folder_lock(folder: Path) -> bool:
    """Whether a saver has its turn in `folder`, or was killed while it had."""
    return os.path.lexists(folder / LOCKS)


def _announce(mine: Path, stack: contextlib.ExitStack) -> bool:
    """Hold the lock file `mine` until `stack` closes. False if another saver is just making or removing its folder."""
    is_new = False
    with contextlib.suppress(FileExistsError):
        mine.parent.mkdir()
        disk.set_mode(mine.parent, stat.S_IMODE(mine.parents[1].stat().st_mode))  # for all who may save there
        is_new = True
    try:
        stack.enter_context(holding(mine))
    except FileNotFoundError:
        return False
    except PermissionError:
        if is_new or not os.access(mine.parents[1], os.W_OK):
            raise
        return False
    return True


def _withdraw(mine: Path) -> None:
    if os.path.lexists(mine):
        mine.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        mine.parent.rmdir()  # only if nobody else is there


def _time_if_alone(mine: Path) -> float | None:
    with contextlib.suppress(FileNotFoundError):  # another saver came before it was locked, and took it for dead
        now = mine.stat().st_mtime
        others = [path for path in mine.parent.glob(f"{STAGING_PREFIX}*.lock") if path != mine]
        if not any(is_held(path, now) for path in others):
            for path in others:
                path.unlink(missing_ok=True)
            return mine.stat().st_mtime
    return None


def _flock(file: BinaryIO, probe: bool) -> bool:
    """False if the mount refuses. A probe raises BlockingIOError if the file is locked."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, (fcntl.LOCK_SH | fcntl.LOCK_NB) if probe else fcntl.LOCK_EX)
    except OSError as error:
        if probe and error.errno == errno.EWOULDBLOCK:
            raise
        return False
    return True


def _holder(pid: int, file: BinaryIO) -> bytes:
    """The start time tells a reused pid, and the inode a copy of the file."""
    process = psutil.Process(pid)
    started = process.status() != psutil.STATUS_ZOMBIE and round(process.create_time() - psutil.boot_time(), 1)
    return f"{socket.gethostname()} {pid} {started} {os.fstat(file.fileno()).st_ino}".encode()


def _beat(path: Path, done: threading.Event) -> None:
    while not done.wait(HEARTBEAT):
        with contextlib.suppress(OSError):
            os.utime(path)
