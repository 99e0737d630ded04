"""Prints reports. Users' text is never markup, and its control characters never reach the terminal."""

import contextlib
import json
import shlex
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ptwm_hf.errors import printable

Report = dict[str, Any]


def show(report: Report, render: Callable[[Report], None], as_json: bool) -> None:
    """Print a report as JSON, or else by `render`."""
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        render(report)


def line(text: str = "") -> None:
    """Print one line, with its control characters escaped."""
    print(printable(text))


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print each warning as one line, without the place in the code."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {printable(message)}", file=sys.stderr)
        yield


def command(name: str, path: str, *options: str) -> str:
    """Return a `ptwm-hf` command that the user can paste."""
    return shlex.join(["ptwm-hf", name, f"./{path}" if path.startswith("-") else path, *options])


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. The first column is text, and the rest are figures."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, heading in enumerate(headings):
        grid.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    print()
    Console().print(grid)


def size(count: float) -> str:
    """Format a number of bytes, in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"
