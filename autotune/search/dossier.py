"""What a name's latest search was given and how it ended, for the commands that look at it."""

import json
from dataclasses import dataclass, field
from typing import Any

import psutil
from pydantic import TypeAdapter

from autotune.config import Config
from autotune.errors import InputError
from autotune.goal import Goal, goal_for
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.state import State
from autotune.storage import write_json
from autotune.workload.bundle import Facts

FORMAT = 1


@dataclass
class Dossier:
    config: Config
    budget_s: float
    started_at: float  # on the time.time clock
    study: str
    facts: Facts
    hardware: Hardware
    original: Recipe
    left_out: dict[str, str]
    recovers: bool  # the space and the model allow recovery
    process: tuple[int, float] = field(default_factory=lambda: _identity(psutil.Process()))
    profile: list[str] = field(default_factory=list)
    postponed: dict[str, float] = field(default_factory=dict)  # recipes, and the seconds they need
    outcome: dict[str, Any] | None = None

    @property
    def goal(self) -> Goal:
        return goal_for(self.config, self.facts)

    @property
    def state(self) -> str:
        if self.outcome:
            return "finished"
        try:
            process = psutil.Process(self.process[0])
            lives = _identity(process) == self.process and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            lives = False
        return "running" if lives else "stopped"

    def save(self, state: State) -> None:
        content = {"format": FORMAT, **_DOSSIER.dump_python(self, mode="json")}
        write_json(state.searches / f"{self.config.name}.json", content)


_DOSSIER = TypeAdapter(Dossier)


def load(state: State, name: str | None) -> Dossier:
    """Without a name, of the search that started last."""
    stored = {file.stem: json.loads(file.read_text()) for file in state.searches.glob("[!.]*.json")}
    if not stored:
        raise InputError("No search is on record in this folder. Run `autotune search`.")
    name = name or max(stored, key=lambda each: stored[each]["started_at"])
    if name not in stored:
        raise InputError(f"No search is named {name}. On record: {', '.join(sorted(stored))}.")
    if stored[name]["format"] > FORMAT:
        raise InputError(f"The search {name} was run by a newer autotune. Upgrade.")
    return _DOSSIER.validate_python(stored[name])


def _identity(process: psutil.Process) -> tuple[int, float]:
    """An ID alone may have passed to another process."""
    return process.pid, process.create_time()
