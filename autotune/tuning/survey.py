"""What a search would do, found out without one: for `init` and `--dry-run`."""

from dataclasses import dataclass
from typing import Any

from autotune.config import Config
from autotune.phrases import counted, figure, listing
from autotune.state import State
from autotune.tuning.budget import Budget
from autotune.tuning.loader import Loader
from autotune.tuning.preparation import begin
from autotune.tuning.progress import Progress
from autotune.tuning.run import describe
from autotune.tuning.sampler import SAMPLED
from autotune.tuning.session import lay_out, open_registry
from autotune.tuning.space import Plan
from autotune.workload.bundle import Facts

_TASKS = {
    "classes": "a classifier",
    "labels": "a classifier with several labels a row",
    "values": "a model of numbers",
    "embeddings": "an embedder",
    "boxes": "a detector",
    "language": "a language model",
}


@dataclass(frozen=True)
class Survey:
    facts: Facts
    inputs: list[str]  # the columns of a table
    plans: dict[str, Plan]  # by kind of hardware

    def findings(self) -> list[str]:
        facts, rows = self.facts, self.facts.rows
        named = f", and reads {listing(self.inputs, 4)}" if self.inputs else ""
        return [
            f"The model is {_TASKS[facts.scoring.task]} of {figure(facts.weights_mb)} MB{named}.",
            describe(facts),
            f"{counted(rows['search'], 'other row')} rank the variants, and {rows['training']:,} "
            "calibrate and recover them.",
        ]

    def spaces(self) -> dict[str, dict[str, Any]]:
        return {kind: _space(plan) for kind, plan in self.plans.items()}


def survey(config: Config, budget: Budget, state: State, progress: Progress) -> Survey:
    """Leaves the prepared rows in the cache, and nothing in a study or in MLflow."""
    progress.phase("loading the model and data, and running the original")
    with begin(config, budget, state) as preparation:
        registry = open_registry(preparation)
        with preparation.fleets(progress.notice) as fleets:
            registry.champion(fleets[0].hardware.target)
            plans = {each.hardware.kind: lay_out(preparation, each)[0] for each in fleets}
        return Survey(preparation.bundle().facts, preparation.sandbox.ask(Loader.columns), plans)


def _space(plan: Plan) -> dict[str, Any]:
    values = {name: dict.fromkeys(getattr(each, name) for each in plan.recipes) for name in SAMPLED}
    settings = {
        name: [each for each in found if each is not None] for name, found in values.items()
    }
    settings |= vars(plan.ladders) | {"recovery": [plan.ladders.recovery]}
    settings["options"] = [each for each in plan.ladders.options if each not in plan.left_out]
    in_use = {name: found for name, found in settings.items() if found}
    return {"recipes": len(plan.recipes), "settings": in_use, "left_out": plan.left_out}
