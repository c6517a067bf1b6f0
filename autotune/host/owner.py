"""Names a process to others, which may run on other machines."""

import os
from pathlib import Path

from autotune.storage import digest


def own_name() -> str:
    return f"{_process_table()}-{os.getpid()}-{_start_tick(os.getpid())}"


def is_known_dead(name: str) -> bool:
    """Of a process on another machine, or in another container, nothing is known."""
    return name.startswith(_process_table()) and not is_known_alive(name)


def is_known_alive(name: str) -> bool:
    table, pid, tick = name.split("-")
    return table == _process_table() and _start_tick(int(pid)) == tick


def _start_tick(pid: int) -> str | None:
    """An ID may have passed to another process, and a time of day moves with the clock."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]


def _process_table() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return digest(boot, Path("/proc/self/ns/pid").stat().st_ino)
