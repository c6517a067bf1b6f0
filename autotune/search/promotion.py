"""Takes a finished search through the gate, and moves the aliases."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.config import Config
from autotune.search.gate.decision import Approved, Decision, Gate, Incumbent
from autotune.search.gate.examiner import Entrant, Examiner
from autotune.storage import digest, unfinished_name
from autotune.tracking.registry import Provenance, Registry, Version
from autotune.tracking.runs import figures
from autotune.trial import Scored


@dataclass(frozen=True)
class Promotion:
    decision: Decision
    promoted: bool  # a variant became the champion
    champion: Version | None
    candidate: Version | None  # if this search named one
    replaced: Version | None
    awaits_sign_off: bool  # the search's result is the candidate


@dataclass(frozen=True)
class Promoter:
    config: Config
    examiner: Examiner
    registry: Registry
    run_id: str
    environment: dict[str, str]

    def promote(
        self,
        results: Sequence[Scored],
        original: Scored,
        say: Callable[[str], None],
        chosen: bool = False,
    ) -> Promotion:
        """A `chosen` variant need not beat the champion, which stays if it fails."""
        builder = self.examiner.bench.builder
        before = self.registry.champion(builder.hardware.target)
        with tempfile.TemporaryDirectory(
            prefix=unfinished_name(), dir=builder.bundle.folder.parent
        ) as scratch:
            gate = Gate(self.examiner, original, Path(scratch), say)
            incumbent = None if chosen else self._incumbent(before, Path(scratch, "champion"))
            decision = gate.decide(results, incumbent)
            winner, candidate = decision.winner, decision.candidate
            say("registering")
            stands = chosen or decision.champion_stands
            champion = winner or (None if stands else gate.approve_original())
            if self.config.promote == "candidate":
                champion, candidate = None, winner or candidate or champion
            self._retire_stale_candidate()
            named = self._publish(candidate, "candidate") if candidate else None
            # Serving systems follow this alias, so it moves last.
            crowned = self._publish(champion, "champion") if champion else None
        promoted = champion is not None and champion is winner
        replaced = before if crowned and crowned != before else None
        awaits_sign_off = self.config.promote == "candidate" and named is not None
        return Promotion(decision, promoted, crowned or before, named, replaced, awaits_sign_off)

    def _incumbent(self, champion: Version | None, folder: Path) -> Incumbent | None:
        if champion is None:
            return None
        made = champion.provenance
        today = self._provenance(Entrant(made.recipe, made.variant))
        if (made.source, made.objective) != (today.source, today.objective):
            return None
        folder.mkdir()
        self.registry.download(champion.number, folder)
        return Incumbent(Entrant(made.recipe, made.variant, folder), made.terms == today.terms)

    def _provenance(self, entrant: Entrant) -> Provenance:
        builder, config = self.examiner.bench.builder, self.config
        # The bundle's name covers the metric and the library versions.
        terms = digest(
            builder.bundle.folder.name,
            builder.hardware.describe(),
            config.accuracy_floor,
            config.limits,
        )
        source = builder.bundle.facts.source
        return Provenance(
            entrant.recipe,
            source,
            entrant.variant,
            terms,
            config.objective,
            builder.hardware.target,
        )

    def _retire_stale_candidate(self) -> None:
        """Nobody should sign off old weights."""
        candidate = self.registry.aliased("candidate")
        if candidate and candidate.provenance.source != self.examiner.schedule.facts.source:
            self.registry.delete_alias("candidate")

    def _publish(self, approved: Approved, alias: str) -> Version:
        provenance = self._provenance(approved.entrant)
        if (current := self.registry.aliased(alias)) and current.provenance == provenance:
            return current
        verdict, facts = approved.verdict, self.examiner.schedule.facts
        evidence = {
            "speedup": approved.speedup,
            **figures(approved.measurement),
            "verdict": verdict.status,
            "metric": facts.scoring.metric.rpartition("/")[2],
            "accuracy": facts.scoring.shown(verdict.score),
            "original_accuracy": facts.scoring.shown(verdict.original_score),
            "accuracy_kept": verdict.kept,
            "accuracy_kept_lower_bound": verdict.lower_bound,
            **verdict.differences,
            "accuracy_floor": self.config.accuracy_floor,
            "holdout_rows": facts.rows["holdout"],
            "holdout_walks": self.examiner.ledger.walks,
            **self.environment,
        }
        text = (
            f"{provenance.recipe}: {approved.speedup:.2f}x the original's speed; {verdict.reason}."
        )
        number = self.registry.register(approved.package, self.run_id, provenance, evidence, text)
        self.registry.set_alias(alias, number)
        return Version(number, provenance, approved.speedup)
