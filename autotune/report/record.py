"""A search as it stands on disk, whether it runs or has ended."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from autotune.agent.diagnosis import why_slower
from autotune.agent.evidence import Evidence
from autotune.recipe import Recipe
from autotune.search import dossier, study
from autotune.search.dossier import Dossier
from autotune.search.study import Entry
from autotune.state import State
from autotune.trial import STOPPED, Result, Scored


@dataclass(frozen=True)
class Record:
    dossier: Dossier
    entries: list[Entry]
    unfinished: list[Recipe]

    @classmethod
    def read(cls, state: State, name: str | None) -> "Record":
        found = dossier.load(state, name)
        return cls(found, *study.read(state.studies_database, found.study))

    @cached_property
    def evidence(self) -> Evidence:
        evidence = Evidence(self.dossier.goal, self.dossier.original)
        for entry in self.entries:
            evidence.add(entry.result)
        return evidence

    def gain(self, result: Result | Scored) -> float | None:
        """On the objective, over the original's trial."""
        original, goal = self.evidence.original, self.evidence.goal
        if not original or not result.measurement:
            return None
        return goal.cost(original.measurement) / goal.cost(result.measurement)

    def diagnosis(self, result: Result) -> str | None:
        return why_slower(result, self.evidence, self.dossier.facts, self.dossier.hardware)

    def row(self, entry: Entry) -> dict[str, Any]:
        result, found = entry.result, entry.result.measurement
        note = result.failure.cause if result.failure else STOPPED if result.stopped else None
        return {
            "trial": entry.number,
            "recipe": str(result.recipe),
            "settings": result.recipe.settings(),
            "state": "failed" if result.failure else "stopped" if result.stopped else "scored",
            "ms_per_row": found and found.timing.ms_per_row,
            "memory_mb": found and found.memory_mb,
            "gain": self.gain(result),
            "accuracy_kept": result.quality and result.quality.kept,
            "reason": entry.reason,
            "note": note,
            "diagnosis": self.diagnosis(result),
        }

    def status(self) -> dict[str, Any]:
        found, leaders = self.dossier, self.evidence.leaders()
        running = (state := found.state) == "running"
        return {
            "name": found.config.name,
            "state": state,
            "seconds_left": max(0, found.started_at + found.budget_s - time.time()) * running,
            "trials": len(self.entries),
            "running": list(map(str, self.unfinished)) if running else [],
            "leader": str(leaders[0].recipe) if leaders else None,
            "leader_gain": self.gain(leaders[0]) if leaders else None,
            "outcome": found.outcome,
        }
