"""Keeps the terminal for autotune's own words."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rich.console import Console

PLAIN_WIDTH = 200  # in a file or pipe, where wrapping only harms


def console(file: TextIO) -> Console:
    """Users' text stays text: no markup is read in it."""
    width = None if file.isatty() else PLAIN_WIDTH
    return Console(file=file, markup=False, highlight=False, emoji=False, width=width)


@contextmanager
def libraries_to(log: Path) -> Iterator[Console]:
    """Sends both standard streams to the log, native code's too. Gives the real standard error."""
    with (
        log.open("a") as target,
        os.fdopen(os.dup(1), "w") as out,
        os.fdopen(os.dup(2), "w") as err,
    ):
        _point_streams(target, target)
        try:
            yield console(err)
        finally:
            _point_streams(out, err)


def _point_streams(out: TextIO, err: TextIO) -> None:
    for stream, file in ((sys.stdout, out), (sys.stderr, err)):
        stream.flush()
        os.dup2(file.fileno(), stream.fileno())
