"""Locks that tell a live saver from a dead one, and keep savers out of each other's folders, on any file system.

A saver holds a lock file with flock, which dies with it. Where a mount refuses flock, the file names its process
instead, and is touched every few seconds for the sake of other machines. There, a saver that was killed on another
machine holds its lock for 30 seconds more.

No lock file is ever shared, so one that is found dead can be removed without a race. That is why these are not the
`filelock` package's: its one shared file has to stay in the user's folder, and without flock it outlives a kill.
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

PATIENCE = 60  # seconds that a saver or a reader waits for a folder
_HEARTBEAT, _STALE = 5, 30  # seconds between two touches of a lock file, and until an untouched one is dead
# A folder's lock files have a subfolder, since looking for them must not take longer in a large folder.
LOCKS = f"{STAGING_PREFIX}turns"


@contextlib.contextmanager
def holding(path: Path) -> Iterator[None]:
    """Create the lock file `path`, which `is_held` until the block ends."""
    with open(path, "xb", buffering=0) as file:
        if _flock(file, probe=False):
            yield
            return
        file.write(_describe_holder(os.getpid(), file))
        done = threading.Event()
        threading.Thread(target=_touch_until, args=(path, done), daemon=True).start()
        try:
            yield
        finally:
            done.set()
            with contextlib.suppress(OSError):
                file.truncate(0)


def is_held(path: Path, now: float) -> bool:
    """Whether a live process holds the lock file `path`.

    `now` is by the file system's clock, which on a network is not this machine's.
    """
    try:
        with open(path, "rb") as file:
            holder = file.read(1024)
            host, _, rest = holder.partition(b" ")
            if host == socket.gethostname().encode():
                pid = int(rest.partition(b" ")[0])
                return holder == _describe_holder(pid, file)
            if not holder and _flock(file, probe=True):
                return False
            return now - os.fstat(file.fileno()).st_mtime < _STALE
    except (BlockingIOError, PermissionError):  # locked, or another user's
        return True
    except (FileNotFoundError, NotADirectoryError, ValueError, OverflowError, psutil.Error):
        return False


@contextlib.contextmanager
def folder_lock(folder: Path) -> Iterator[float]:
    """Keep other savers out of `folder`, and yield the file system's time.

    Each saver creates its own lock file before it looks for others, so of two that meet at least one steps back.
    """
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        mine = folder / LOCKS / f"{STAGING_PREFIX}{secrets.token_hex(8)}.lock"
        with contextlib.ExitStack() as stack:
            stack.callback(_remove_lock_file, mine)
            if _create_lock_file(mine, stack) and (now := _time_if_alone(mine)) is not None:
                yield now
                return
        time.sleep(random.SystemRandom().uniform(0.01, 0.1))  # ranks often share a seed
    raise PtwmError(f"{folder}: a save is running there; try again when it has finished")


def has_folder_lock(folder: Path) -> bool:
    """Whether a saver has locked `folder`, or was killed while it had."""
    return os.path.lexists(folder / LOCKS)


def _create_lock_file(mine: Path, stack: contextlib.ExitStack) -> bool:
    """Hold `mine` until `stack` closes. Return False if another saver is just making or removing its subfolder."""
    subfolder, folder = mine.parent, mine.parent.parent
    made_subfolder = False
    with contextlib.suppress(FileExistsError):
        subfolder.mkdir()
        disk.set_mode(subfolder, stat.S_IMODE(folder.stat().st_mode))  # for all who may save there
        made_subfolder = True
    try:
        stack.enter_context(holding(mine))
    except FileNotFoundError:
        return False
    except PermissionError:
        if made_subfolder or not os.access(folder, os.W_OK):
            raise
        return False
    return True


def _remove_lock_file(mine: Path) -> None:
    if os.path.lexists(mine):  # on a read-only mount, even removing a missing file is an error
        mine.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        mine.parent.rmdir()  # only if nobody else is there


def _time_if_alone(mine: Path) -> float | None:
    """Return the file system's time if no other lock file beside `mine` is held, and remove the dead ones."""
    with contextlib.suppress(FileNotFoundError):  # another saver came before it was locked, and took it for dead
        now = mine.stat().st_mtime
        others = [path for path in mine.parent.glob(f"{STAGING_PREFIX}*.lock") if path != mine]
        if not any(is_held(path, now) for path in others):
            for path in others:
                path.unlink(missing_ok=True)
            return mine.stat().st_mtime
    return None


def _flock(file: BinaryIO, probe: bool) -> bool:
    """Lock `file`. Return False if the mount refuses. A probe does not wait: it raises BlockingIOError instead."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, (fcntl.LOCK_SH | fcntl.LOCK_NB) if probe else fcntl.LOCK_EX)
    except OSError as error:
        if probe and error.errno == errno.EWOULDBLOCK:
            raise
        return False
    return True


def _describe_holder(pid: int, file: BinaryIO) -> bytes:
    """Return what a lock file holds without flock. The start time tells a reused pid, and the inode a copied file."""
    process = psutil.Process(pid)
    is_alive = process.status() != psutil.STATUS_ZOMBIE
    started = round(process.create_time() - psutil.boot_time(), 1) if is_alive else "never"
    return f"{socket.gethostname()} {pid} {started} {os.fstat(file.fileno()).st_ino}".encode()


def _touch_until(path: Path, done: threading.Event) -> None:
    while not done.wait(_HEARTBEAT):
        with contextlib.suppress(OSError):
            os.utime(path)
