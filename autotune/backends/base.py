"""What a backend declares."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from autotune.host.hardware import Hardware
from autotune.recipe import Option, Quantization, Recipe
from autotune.runtime.manifest import FUNCTIONS_FOLDER, INTERFACE_FILE, TOKENIZER_FILE
from autotune.storage import copy_files
from autotune.workload.bundle import Bundle, Facts


@dataclass(frozen=True)
class Build:
    """What a step works with."""

    source: Path  # the artifact before it
    target: Path  # to fill; holds the shared files already
    bundle: Bundle
    hardware: Hardware
    checkpoint: Path  # a file that outlives an interrupted step
    eager: Path  # the last artifact before it that holds the module in fp32
    legacy: Path  # where recovery leaves what a later version of the model can inherit
    fallback: Path | None = None  # a cascade's second stage
    scores: Path | None = None  # of the search rows, if a trial of the first stage has left them
    unpruned: Path | None = None  # where its runtime's first step puts the same with no pruning
    outline: Path | None = None  # where that step keeps a graph without weights, for any version

    def copy_shared_files(self) -> None:
        """What every artifact of a workload holds."""
        for name in (INTERFACE_FILE, TOKENIZER_FILE):
            if (self.source / name).exists():
                shutil.copyfile(self.source / name, self.target / name)
        if (self.source / FUNCTIONS_FOLDER).exists():
            copy_files(self.source / FUNCTIONS_FOLDER, self.target / FUNCTIONS_FOLDER)


@dataclass(frozen=True, repr=False)
class Step:
    """`function(build, *settings)`. Settings that appear in no step need no rebuild."""

    function: Callable[..., None]
    settings: tuple[Any, ...] = ()
    recovery_s: int = 0  # of training, whose result is kept with the study
    awaited: bool = False  # by many other builds, so it gets every core
    refits: bool = False  # it can put a module's weights into a graph that it made before

    @property
    def name(self) -> str:
        return f"{self.function.__module__.rpartition('.')[2]}.{self.function.__name__}"

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}{self.settings}"


class Backend(Protocol):
    name: str  # its engine is runtime/<name>_engine.py
    quantizations: tuple[Quantization, ...]
    options: tuple[Option, ...]

    def adapt(self, recipe: Recipe, hardware: Hardware, facts: Facts) -> Recipe | str:
        """The recipe without the settings that this backend ignores, or why it cannot run."""

    def steps(self, recipe: Recipe) -> list[Step]:
        """From the eager artifact, pruned already, to the one that is served."""

    def package(self) -> str:
        """What serving needs installed."""
