"""Keeps the folder of workloads and builds under its size cap."""

import shutil
from collections.abc import Collection
from pathlib import Path

import psutil

from autotune.storage import UNFINISHED_PREFIX, folder_mb, unfinished_name

CAP_MB = 20_000


def trim(cache: Path, in_use: Collection[Path], cap_mb: float = CAP_MB) -> None:
    """Delete the least recently used entries, but none `in_use`."""
    for entry in in_use:
        if entry.exists():
            entry.touch()
    entries = [entry for entry in cache.iterdir() if entry.is_dir()]
    finished = [entry for entry in entries if not entry.name.startswith(UNFINISHED_PREFIX)]
    sizes = {entry: folder_mb(entry) for entry in finished}
    excess_mb = sum(sizes.values()) - cap_mb
    for entry in sorted(finished, key=lambda each: each.stat().st_mtime):
        if excess_mb <= 0 or entry in in_use:  # those were touched last
            return
        # Renamed first, so that a kill leaves no half of an entry under its name.
        shutil.rmtree(entry.rename(entry.with_name(unfinished_name(entry.name))))
        excess_mb -= sizes[entry]


def remove_unfinished(cache: Path) -> None:
    """What killed builds left behind."""
    for entry in cache.glob(f"{UNFINISHED_PREFIX}*"):
        if not psutil.pid_exists(int(entry.name.removeprefix(UNFINISHED_PREFIX).split("-")[0])):
            shutil.rmtree(entry, ignore_errors=True)
