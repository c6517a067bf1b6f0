"""What a backend declares."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.workload.bundle import Bundle, Facts


@dataclass(frozen=True)
class Build:
    """What a step works with."""

    source: Path  # the artifact before it
    target: Path  # to fill; holds the interface and tokenizer already
    bundle: Bundle
    hardware: Hardware
    checkpoint: Path  # a file that outlives an interrupted step
    fallback: Path | None = None  # a cascade's second stage


@dataclass(frozen=True)
class Step:
    """`function(build, *settings)`. Settings that appear in no step need no rebuild."""

    function: Callable[..., None]
    settings: tuple[Any, ...] = ()
    recovery_s: int = 0  # of training, whose result is kept with the study

    def __str__(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}{self.settings}"


class Backend(Protocol):
    name: str  # its engine is runtime/<name>_engine.py

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | None:
        """The recipe without the settings that this backend ignores; None if it cannot run."""

    def steps(self, recipe: Recipe) -> list[Step]:
        """From the eager artifact, pruned already, to the one that is served."""

    def packages(self, artifact: Path) -> list[str]:
        """What serving the artifact needs installed."""
