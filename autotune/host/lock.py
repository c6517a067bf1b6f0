"""One timing at a time on this host, across searches and users. Builds pause for it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Not under TMPDIR, which differs between users.
LOCK_PATH = "/tmp/autotune-host.lock"
POLL_S = 0.02

_held_here = False


class OutOfTime(Exception):
    """The search's deadline passed."""


@contextmanager
def exclusive(deadline: float) -> Iterator[None]:
    """Hold the host alone. `deadline` is on the `time.monotonic` clock."""
    global _held_here
    if _held_here:
        yield
        return
    with _opened() as descriptor:
        while not _try_lock(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise OutOfTime
            time.sleep(POLL_S)
        _held_here = True
        try:
            yield
        finally:
            _held_here = False


def held_elsewhere() -> bool:
    if _held_here:
        return False
    with _opened() as descriptor:
        return not _try_lock(descriptor, fcntl.LOCK_SH)


@contextmanager
def _opened() -> Iterator[int]:
    try:  # Linux refuses O_CREAT on another user's file in /tmp
        descriptor = os.open(LOCK_PATH, os.O_RDONLY)
    except FileNotFoundError:
        descriptor = os.open(LOCK_PATH, os.O_RDONLY | os.O_CREAT)
        os.fchmod(descriptor, 0o444)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
