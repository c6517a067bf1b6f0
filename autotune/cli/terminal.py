"""Keeps the terminal for autotune's own words."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from rich.console import Console

from autotune.report.display import Display, console
from autotune.state import State
from autotune.tuning.budget import Budget


@contextmanager
def libraries_silenced(state: State) -> Iterator[Console]:
    """Sends both standard streams to the log, native code's too. Gives the real standard error."""
    state.create()
    with (
        state.log.open("a") as target,
        os.fdopen(os.dup(1), "w") as out,
        os.fdopen(os.dup(2), "w") as err,
    ):
        _point_streams(target, target)
        try:
            yield console(err)
        finally:
            _point_streams(out, err)


@contextmanager
def progress(state: State, budget: Budget) -> Iterator[Display]:
    with libraries_silenced(state) as errors, Display(errors, budget) as display:
        yield display


def tell(for_people: Callable[[Console], None], for_programs: Any, as_json: bool) -> None:
    """With `--json`, standard output holds the object alone."""
    for_people(console(sys.stderr if as_json else sys.stdout))
    if as_json:
        print(json.dumps(for_programs))


def show(for_people: Callable[[Console], None], for_programs: Any, as_json: bool) -> None:
    """One or the other."""
    if as_json:
        print(json.dumps(for_programs))
    else:
        for_people(console(sys.stdout))


def _point_streams(out: TextIO, err: TextIO) -> None:
    for stream, file in ((sys.stdout, out), (sys.stderr, err)):
        with suppress(OSError):  # the log's disk may be full
            stream.flush()
        os.dup2(file.fileno(), stream.fileno())
