"""Keeps the folder of workloads and builds under its size cap."""

import contextlib
import fcntl
import math
import os
import shutil
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

from autotune.storage import UNFINISHED_PREFIX, folder_mb, unfinished_name

CAP_MB = 20_000
_trimming = threading.Lock()


def trim(
    cache: Path, in_use: Collection[Path], cap_mb: float = CAP_MB, unused_s: float = math.inf
) -> None:
    """Delete the least recently used entries, but none `in_use`."""
    with _trimming:
        for entry in in_use:
            if entry.exists():
                entry.touch()
        entries = [entry for entry in cache.iterdir() if entry.is_dir()]
        finished = [entry for entry in entries if not entry.name.startswith(UNFINISHED_PREFIX)]
        sizes = {entry: folder_mb(entry) for entry in finished}
        excess_mb = sum(sizes.values()) - cap_mb
        for entry in sorted(finished, key=lambda each: each.stat().st_mtime):
            is_old = time.time() - entry.stat().st_mtime > unused_s
            if (excess_mb <= 0 and not is_old) or entry in in_use:  # those were touched last
                return
            # Renamed first, so that a kill leaves no half of an entry under its name.
            shutil.rmtree(entry.rename(entry.with_name(unfinished_name(entry.name))))
            excess_mb -= sizes[entry]


def remove_unfinished(cache: Path) -> None:
    """What killed builds left behind."""
    for entry in cache.glob(f"{UNFINISHED_PREFIX}*"):
        if not psutil.pid_exists(int(entry.name.removeprefix(UNFINISHED_PREFIX).split("-")[0])):
            shutil.rmtree(entry, ignore_errors=True)


def in_use(cache: Path) -> contextlib.AbstractContextManager[None]:
    """Keeps `clean` away."""
    return _locked(cache, fcntl.LOCK_SH)


def clean(cache: Path, cap_mb: float, unused_s: float) -> None:
    """Does nothing while a search uses the cache."""
    with contextlib.suppress(BlockingIOError), _locked(cache, fcntl.LOCK_EX | fcntl.LOCK_NB):
        remove_unfinished(cache)
        trim(cache, (), cap_mb, unused_s)
        for lock in cache.glob("*.lock"):
            lock.unlink()


@contextlib.contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)
