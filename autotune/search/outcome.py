"""How a search ended, for people and for programs."""

from dataclasses import dataclass
from typing import Any

from autotune.search.promotion import Promotion
from autotune.tracking.registry import Version
from autotune.tracking.runs import figures
from autotune.trial import Scored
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

    @property
    def model_uri(self) -> str:
        return (
            f"models:/{self.name}@{'candidate' if self.promotion.awaits_sign_off else 'champion'}"
        )

    @property
    def speedup(self) -> float:
        """Of the model at `model_uri` over the original, as the gate last timed them."""
        promotion = self.promotion
        unchanged = not promotion.promoted and not promotion.awaits_sign_off
        if unchanged and promotion.decision.champion_speedup:
            return promotion.decision.champion_speedup
        served = promotion.candidate if promotion.awaits_sign_off else promotion.champion
        return served.speedup if served else 1.0

    def metrics(self) -> dict[str, float]:
        found = {"trials": self.trials, "failed_trials": self.failed, "speedup": self.speedup}
        if winner := self.promotion.decision.winner:
            found |= figures(winner.measurement)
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
            "rows_needed": decision.candidate and decision.candidate.verdict.rows_needed,
            "metric": self.facts.scoring.metric,
            "holdout_rows": self.facts.rows["holdout"],
            "original": figures(decision.original)
            | {"accuracy": self.facts.scoring.shown(self.facts.original_score)},
            "gate": decision.findings,
            "refused": decision.refused,
            "front": [
                {
                    "recipe": each.recipe.settings(),
                    **figures(each.measurement),
                    "accuracy_kept": each.quality.kept,
                }
                for each in self.front
            ],
            "left_out": self.left_out,
            "exhausted": self.exhausted,
            "elapsed_s": self.elapsed_s,
            "study": self.study,
            "run_id": self.run_id,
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
