"""What this machine's CPU can do."""

import os
import re
from pathlib import Path

VNNI_FLAGS = frozenset({"avx512_vnni", "avx_vnni", "amx_int8"})


def cpu_info(*fields: str) -> str:
    """The first of these /proc/cpuinfo fields, or "" where there is none."""
    path = Path("/proc/cpuinfo")
    text = path.read_text() if path.exists() else ""
    found = re.search(rf"^(?:{'|'.join(fields)})\s*: (.*)$", text, re.MULTILINE)
    return found[1] if found else ""


def int8_can_saturate() -> bool:
    """Without VNNI, x86 sums int8 products in 16 bits."""
    flags = cpu_info("flags").split()
    return bool(flags) and VNNI_FLAGS.isdisjoint(flags)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
