"""The wall-clock budget, and how it is shared out."""

import re
import time
from dataclasses import dataclass, field

from autotune.errors import InputError

MAX_SECONDS = 30 * 86_400
GRACE_S = 6.0  # of the ten allowed: only to leave a champion when time ran out
_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_DURATION = re.compile("".join(rf"(?:(\d+(?:\.\d+)?){unit})?" for unit in _UNITS), re.ASCII)


def parse_duration(text: str) -> float:
    found = _DURATION.fullmatch("".join(text.lower().split()))
    amounts = found.groups() if found else ()
    seconds = sum(float(n) * unit for n, unit in zip(amounts, _UNITS.values(), strict=False) if n)
    if not 0 < seconds <= MAX_SECONDS:
        raise InputError(f"--budget must be like 90s, 10m, 4h or 1h30m, up to 30d, not {text!r}.")
    return seconds


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return (
        f"{hours}h{minutes:02}m"
        if hours
        else f"{minutes}m{seconds:02}s"
        if minutes
        else f"{seconds}s"
    )


@dataclass(frozen=True)
class Budget:
    seconds: float
    started: float = field(default_factory=time.monotonic)

    @property
    def deadline(self) -> float:
        return self.started + self.seconds

    @property
    def left_s(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def trial_timeout_s(self) -> float:
        """For one build or load, so that a hang is found while there is still time to go on."""
        return min(max(self.seconds / 3, 15), 1800)

    @property
    def turn_s(self) -> float:
        """For which the gate times each model."""
        return min(max(self.seconds / 150, 0.6), 8)
