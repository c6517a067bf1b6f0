"""How a command ends: its status, its one message, and its deadline."""

import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import typer

from autotune.errors import InputError, Obstacle, summarise
from autotune.state import State
from autotune.storage import blames_the_disk, disk_full, is_full


@contextmanager
def exit_status(when_stopped: str = "Stopped.") -> Iterator[None]:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, _interrupt)
    try:
        yield
    except (InputError, Obstacle) as error:
        _leave_if_disk_full(error)
        _leave(f"Error: {error}", 2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        _leave(when_stopped, 1)
    except (Exception, _Overrun) as error:
        _leave_if_disk_full(error)
        details = ""
        if (log := State.here().log).exists():
            with suppress(OSError), log.open("a") as file:
                traceback.print_exc(file=file)
            details = f"\nDetails are in {log}"
        _leave(f"Error: {summarise(error)}{details}", 1)


def _interrupt(*_: object) -> NoReturn:
    for stop in (signal.SIGINT, signal.SIGTERM):  # a second one would cut the clean-up short
        signal.signal(stop, signal.SIG_IGN)
    raise KeyboardInterrupt


def _leave_if_disk_full(error: BaseException) -> None:
    """Whatever failed then, that is the cause."""
    folder = State.here().folder
    if blames_the_disk(error) or (folder.exists() and is_full(folder)):
        _leave(f"Error: {disk_full()}", 1)


def _leave(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    raise typer.Exit(status)


class _Overrun(BaseException):
    """Not an Exception, which libraries would catch and retry."""


@contextmanager
def ended_after(seconds: float) -> Iterator[None]:
    def overrun(*_: object) -> NoReturn:
        raise _Overrun("the budget ran out while waiting for MLflow, Ray or the disk")

    signal.signal(signal.SIGALRM, overrun)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 1))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
