"""A search as it stands on disk, whether it runs or has ended."""

import time
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from autotune.agent.diagnosis import why_slower
from autotune.agent.evidence import Evidence
from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.state import State
from autotune.trial import STOPPED, Result, Scored
from autotune.tuning import dossier, study
from autotune.tuning.dossier import Dossier
from autotune.tuning.study import Entry

if TYPE_CHECKING:
    import pandas as pd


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
        results = (entry.result for entry in self.entries)
        return Evidence(self.dossier.goal, self.dossier.original, results)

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

    def rows(self) -> list[dict[str, Any]]:
        return list(map(self.row, self.entries))

    def entry(self, number: int) -> Entry:
        if number not in range(len(self.entries)):
            raise InputError(f"There is no trial {number}. The last is {len(self.entries) - 1}.")
        return self.entries[number]

    def frame(self) -> "pd.DataFrame":
        """With a column for each setting."""
        import pandas as pd

        return (
            pd.DataFrame([row | row["settings"] for row in self.rows()])
            .drop(columns="settings")
            .set_index("trial")
        )

    def status(self) -> dict[str, Any]:
        found, leaders = self.dossier, self.evidence.leaders()
        running = (state := found.state) == "running"
        return {
            "name": found.name,
            "state": state,
            "seconds_left": max(0, found.started_at + found.budget_s - time.time()) * running,
            "trials": len(self.entries),
            "running": list(map(str, self.unfinished)) if running else [],
            "leader": str(leaders[0].recipe) if leaders else None,
            "leader_gain": self.gain(leaders[0]) if leaders else None,
            "outcome": found.outcome,
        }
