"""Tells the user how long work is going: with a bar on a terminal or in a notebook, and with lines in a log."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Iterator
from typing import Protocol

from huggingface_hub.utils import are_progress_bars_disabled, tqdm

logger = logging.getLogger("ptwm_hf")
SECONDS_BETWEEN_LINES = 30


class Advance(Protocol):
    def __call__(self, steps: int = 1, /) -> None:
        """Note that so many more steps are done."""


def report(line: str) -> None:
    """Log a line at level INFO. If the program does not log at that level, print it where a bar would be shown."""
    if logger.isEnabledFor(logging.INFO):
        logger.info(line)
    elif not are_progress_bars_disabled():
        print(line, file=sys.stderr, flush=True)


@functools.cache
def advise_once(line: str) -> None:
    """Log a line at level WARNING, once in a process. A program may treat a Python warning as an error."""
    logger.warning(line)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """For the command, which turns bars off where stderr is no terminal."""
    handler, level = logging.StreamHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


@contextlib.contextmanager
def stage(label: str, total: int) -> Iterator[Advance]:
    """Show a stage of `total` steps. A log is told when it starts."""
    with tqdm(desc=label, total=total, leave=False, disable=None, unit_scale=total > 10_000) as bar:
        (report if bar.disable else logger.info)(f"{label}...")
        yield _advancing(bar, label, total)


@contextlib.contextmanager
def of_bytes(label: str, total: int, hidden: bool = False) -> Iterator[Advance]:
    """Show work on `total` bytes. Most such work is short, so a log hears of it only if it lasts."""
    with tqdm(desc=label, total=total, unit="B", unit_scale=True, leave=False, disable=hidden or None) as bar:
        yield bar.update if hidden else _advancing(bar, label, total)


def _advancing(bar: tqdm, label: str, total: int) -> Advance:
    started = last_line = time.monotonic()
    done, write = 0, report if bar.disable else logger.info

    def advance(steps: int = 1, /) -> None:
        nonlocal done, last_line
        bar.update(steps)
        done, now = done + steps, time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LINES and 0 < done < total:
            last_line, elapsed = now, now - started
            spent, left = map(tqdm.format_interval, (elapsed, elapsed * (total - done) / done))
            write(f"{label}: {done / total:.0%} after {spent}, about {left} to go")

    return advance
