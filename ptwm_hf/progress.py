"""Tells the user how long work is going: with a bar on a terminal or in a notebook, and with lines in a log."""

import contextlib
import functools
import logging
import sys
import time
from collections.abc import Callable, Iterator

from huggingface_hub.utils import are_progress_bars_disabled, tqdm

logger = logging.getLogger("ptwm_hf")
SECONDS_BETWEEN_LINES = 30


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


def log_to_stderr() -> None:
    """For the command, which turns bars off where stderr is no terminal."""
    logger.setLevel(logging.INFO)
    logger.handlers = [logging.StreamHandler()]


@contextlib.contextmanager
def stage(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a stage of `total` steps. It gives `advance(steps=1)`, to call as they are done."""
    started = last_line = time.monotonic()
    done = 0

    with tqdm(desc=label, total=total, leave=False, disable=None, unit_scale=total > 10_000) as bar:
        write = report if bar.disable else logger.info

        def advance(steps: int = 1) -> None:
            nonlocal done, last_line
            bar.update(steps)
            done, now = done + steps, time.monotonic()
            if now - last_line >= SECONDS_BETWEEN_LINES and 0 < done < total:
                last_line, elapsed = now, now - started
                left = elapsed * (total - done) / done
                write(f"{label}: {done / total:.0%} after {_clock(elapsed)}, about {_clock(left)} to go")

        write(f"{label}...")
        yield advance


def _clock(seconds: float) -> str:
    return tqdm.format_interval(seconds)
