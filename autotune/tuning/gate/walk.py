"""The order in which finalists meet the holdout, and where that stops."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from autotune.tuning.gate.accuracy import Verdict

Finalist = TypeVar("Finalist")


@dataclass
class Walk(Generic[Finalist]):
    verdicts: dict[Finalist, Verdict] = field(default_factory=dict)
    passed: list[Finalist] = field(default_factory=list)
    undecided: list[Finalist] = field(default_factory=list)
    pace: float = 1.0  # how many times longer than expected it took


def walk(finalists: Iterable[Finalist], judge: Callable[[Finalist], Verdict]) -> Walk[Finalist]:
    """Safest first. Nothing passes after a failed bound, which keeps the error rate at 5%."""
    found: Walk[Finalist] = Walk()
    stopped = False
    for finalist in finalists:
        verdict = found.verdicts[finalist] = judge(finalist)
        stopped |= verdict.stops_walk
        if verdict.status != "failed":
            (found.undecided if stopped else found.passed).append(finalist)
        elif verdict.stops_walk:
            break  # after thin data it goes on, to find the best candidate
    return found
