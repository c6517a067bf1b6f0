"""How a search ended, for people and for programs."""

from dataclasses import dataclass, field
from typing import Any

from autotune.tracking.registry import Version
from autotune.trial import Scored
from autotune.tuning.gate import speed
from autotune.tuning.promotion import Promotion
from autotune.workload.bundle import Facts


@dataclass(frozen=True)
class Outcome:
    name: str
    study: str
    run_id: str
    facts: Facts
    trials: int
    failed: int
    exhausted: bool  # nothing was left to try
    elapsed_s: float
    original: Scored
    front: list[Scored]
    promotion: Promotion
    left_out: dict[str, str]
    suffix: str  # of its aliases
    # On a mixed cluster, by kind of hardware. A text says why a search failed.
    others: dict[str, "Outcome | str"] = field(default_factory=dict)

    @property
    def model_uri(self) -> str:
        alias = "candidate" if self.promotion.withheld else "champion"
        return f"models:/{self.name}@{alias}{self.suffix}"

    @property
    def speedup(self) -> float:
        """Of the model at `model_uri` over the original, as the gate last timed them."""
        promotion = self.promotion
        unchanged = not promotion.promoted and not promotion.withheld
        if unchanged and promotion.decision.champion_speedup:
            return promotion.decision.champion_speedup
        served = promotion.candidate if promotion.withheld else promotion.champion
        return served.speedup if served else 1.0

    def metrics(self) -> dict[str, float]:
        found = {"trials": self.trials, "failed_trials": self.failed, "speedup": self.speedup}
        if winner := self.promotion.decision.winner:
            found |= winner.measurement.figures()
            accuracy = self.facts.scoring.shown(winner.verdict.score)
            found |= {"accuracy": accuracy, "accuracy_kept": winner.verdict.kept}
            found |= winner.verdict.differences
        return found

    def as_json(self) -> dict[str, Any]:
        promotion, decision = self.promotion, self.promotion.decision
        return {
            "promoted": promotion.promoted,
            "model_uri": self.model_uri,
            **self.metrics(),
            "name": self.name,
            "champion": _version(promotion.champion),
            "candidate": _version(promotion.candidate),
            "withheld": promotion.withheld,
            "rows_needed": decision.candidate and decision.candidate.verdict.rows_needed,
            "metric": self.facts.scoring.metric,
            "holdout_rows": self.facts.rows["holdout"],
            "original": decision.original.figures()
            | {"accuracy": self.facts.scoring.shown(self.facts.original_score)},
            "gate": decision.findings,
            "refused": decision.refused,
            "verdicts": {
                str(recipe): {
                    "status": each.status,
                    "kept": each.kept,
                    "lower_bound": each.lower_bound,
                }
                for recipe, each in decision.verdicts.items()
            },
            "raced": self._raced(),
            "front": [
                {
                    "recipe": each.recipe.settings(),
                    **each.measurement.figures(),
                    "accuracy_kept": each.quality.kept,
                }
                for each in self.front
            ],
            "left_out": self.left_out,
            "exhausted": self.exhausted,
            "elapsed_s": self.elapsed_s,
            "study": self.study,
            "run_id": self.run_id,
            "other_kinds": {
                kind: {"error": each} if isinstance(each, str) else each.as_json()
                for kind, each in self.others.items()
            },
        }

    def _raced(self) -> dict[str, Any]:
        raced = self.promotion.decision.raced
        return {
            str(recipe): {
                "speedup": speed.speedup(turns, raced[self.original.recipe]),
                "speedup_bounds": speed.speedup_bounds(turns, raced[self.original.recipe]),
                "latency_ms": turns.measurement.timing.mean_ms,
                "preprocessing_ms": turns.around_ms[0],
                "postprocessing_ms": turns.around_ms[1],
                "memory_mb": turns.measurement.memory_mb,
            }
            for recipe, turns in raced.items()
        }


def _version(version: Version | None) -> dict[str, Any] | None:
    if version is None:
        return None
    return {
        "version": version.number,
        "recipe": version.provenance.recipe.settings(),
        "label": str(version.provenance.recipe),
        "speedup": version.speedup,
    }
