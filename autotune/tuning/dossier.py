"""What a name's latest search was given and how it ended, for the commands that look at it."""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from autotune.config import Config
from autotune.errors import InputError
from autotune.goal import Goal, goal_for
from autotune.host.hardware import Hardware
from autotune.host.owner import is_known_alive, own_name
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
    run_id: str
    kind: str | None = None  # of a mixed cluster's hardware, other than the config's target
    process: str = field(default_factory=own_name)
    profile: list[str] = field(default_factory=list)
    postponed: dict[str, float] = field(default_factory=dict)  # recipes, and the seconds they need
    outcome: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return self.config.name + (f"@{self.kind}" if self.kind else "")

    @property
    def goal(self) -> Goal:
        return goal_for(self.config, self.facts)

    @property
    def state(self) -> str:
        if self.outcome:
            return "finished"
        return "running" if is_known_alive(self.process) else "stopped"

    def save(self, state: State) -> None:
        content = {"format": FORMAT, **_DOSSIER.dump_python(self, mode="json")}
        write_json(state.searches / f"{self.name}.json", content)


_DOSSIER = TypeAdapter(Dossier)


def names(state: State) -> list[str]:
    return sorted(file.stem for file in state.searches.glob("[!.]*.json"))


def load(state: State, name: str | None) -> Dossier:
    """Without a name, of the search that wrote last."""
    files = {each: state.searches / f"{each}.json" for each in names(state)}
    if not files:
        raise InputError("No search is on record in this folder. Run `autotune search`.")
    name = name or max(files, key=lambda each: ("@" not in each, files[each].stat().st_mtime_ns))
    if name not in files:
        raise InputError(f"No search is named {name}. On record: {', '.join(files)}.")
    stored = json.loads(files[name].read_text())
    if stored["format"] > FORMAT:
        raise InputError(f"The search {name} was run by a newer autotune. Upgrade.")
    return _DOSSIER.validate_python(stored)
