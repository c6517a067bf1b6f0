"""Takes a finished search through the gate, and moves the aliases."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from autotune.config import Config
from autotune.errors import Obstacle
from autotune.host.lock import OutOfTime
from autotune.host.sandbox import SandboxError
from autotune.storage import digest, unfinished_name
from autotune.tracking import sources
from autotune.tracking.registry import ORIGIN_TAG, Provenance, Registry, Version
from autotune.trial import Scored
from autotune.tuning.gate.decision import Approved, Decision, Gate, Incumbent
from autotune.tuning.gate.examiner import Examiner
from autotune.tuning.gate.hidden import index_harm
from autotune.tuning.gate.procedures import Entrant

# A person's `choice` need not beat the champion. The `daemon` leaves what is risky to a person.
Mandate = Literal["search", "choice", "daemon"]


@dataclass(frozen=True)
class Promotion:
    decision: Decision
    promoted: bool  # a variant became the champion
    champion: Version | None
    candidate: Version | None  # if this search named one
    replaced: Version | None
    withheld: str | None  # why the search's result is only the candidate


@dataclass(frozen=True)
class Promoter:
    config: Config
    examiner: Examiner
    registry: Registry
    run_id: str
    environment: dict[str, str]
    origin: str | None
    mixed: bool  # the cluster has several kinds of hardware

    def promote(
        self,
        results: Sequence[Scored],
        original: Scored,
        say: Callable[[str], None],
        mandate: Mandate,
    ) -> Promotion:
        builder = self.examiner.bench.builder
        before = self.registry.champion(builder.hardware.target)
        with tempfile.TemporaryDirectory(
            prefix=unfinished_name(), dir=builder.bundle.folder.parent
        ) as folder:
            scratch = Path(folder)
            gate = Gate(self.examiner, original, scratch, say)
            incumbent = None if mandate == "choice" else self._incumbent(before, scratch)
            decision = gate.decide(results, incumbent)
            say("registering")
            stands = mandate == "choice" or decision.champion_stands
            best = decision.winner or (None if stands else gate.approve_original())
            undecided, withheld = decision.candidate, None
            if self.config.promote == "candidate" and mandate != "choice":
                best, undecided = decision.winner or undecided or best, None
                withheld = "the config has `promote: candidate`"
            elif best and before and mandate == "daemon":
                withheld = self._broken_index(before, scratch)
            result, candidate = (
                self._register(each) if each else None for each in (best, undecided)
            )
        if not result and not candidate and not before:
            return Promotion(decision, False, None, None, None, None)
        with self.registry.leased():
            serving = self.registry.aliased("champion")
            withheld = self._interference(before, serving, mandate) or withheld
            crowned = None if withheld else result
            candidate = (result if withheld else None) or candidate
            self._name_candidate(candidate)
            if (
                champion := crowned or serving
            ):  # serving systems follow this alias, so it moves last
                self.registry.crown(champion, self.mixed)
            if crowned:
                self.registry.note_rollback(None)
        promoted = bool(crowned and best is decision.winner)
        replaced = serving if crowned and crowned != serving else None
        return Promotion(
            decision, promoted, champion, candidate, replaced, withheld if result else None
        )

    def _interference(
        self, before: Version | None, serving: Version | None, mandate: Mandate
    ) -> str | None:
        """What others did during the search, or before it."""
        if mandate == "daemon":
            if self.origin and sources.pin(self.registry.client, self.config.model) != self.origin:
                raise Obstacle(
                    f"{self.config.model} moved during the search, so nothing was promoted."
                )
            if self.registry.rolled_back_from() == (
                self.origin or self.examiner.schedule.facts.source
            ):
                return "a person rolled back an earlier champion of this source"
        return None if serving == before else "the champion changed while the gate was at work"

    def _incumbent(self, champion: Version | None, scratch: Path) -> Incumbent | None:
        if champion is None:
            return None
        made = champion.provenance
        today = self._provenance(Entrant(made.recipe, made.variant))
        if (made.source, made.objective) != (today.source, today.objective):
            return None
        return Incumbent(fetched(self.registry, champion, scratch), made.terms == today.terms)

    def _broken_index(self, champion: Version, scratch: Path) -> str | None:
        facts, rows = self.examiner.schedule.facts, self.examiner.bench.builder.bundle.search
        if facts.scoring.task != "embeddings" or champion.provenance.source == facts.source:
            return None
        try:
            harm = self.examiner.assess(fetched(self.registry, champion, scratch), rows, index_harm)
        except (SandboxError, OutOfTime) as error:
            harm = f"they could not be compared: {str(error) or 'the budget ran out'}"
        return harm and f"its embeddings would break an index of the champion's: {harm}"

    def _provenance(self, entrant: Entrant) -> Provenance:
        builder, config = self.examiner.bench.builder, self.config
        # The bundle's name covers the metric and the library versions.
        terms = digest(
            builder.bundle.folder.name,
            builder.hardware.describe(),
            config.accuracy_floor,
            config.limits,
        )
        source, target = builder.bundle.facts.source, builder.hardware.target
        return Provenance(entrant.recipe, source, entrant.variant, terms, config.objective, target)

    def _name_candidate(self, candidate: Version | None) -> None:
        source = self.examiner.schedule.facts.source
        if candidate:
            self.registry.set_alias("candidate", candidate.number)
        elif (
            earlier := self.registry.aliased("candidate")
        ) and earlier.provenance.source != source:
            self.registry.delete_alias("candidate")  # nobody should sign off old weights

    def _register(self, approved: Approved) -> Version:
        provenance = self._provenance(approved.entrant)
        version = self.registry.find(provenance) or self.registry.register(
            approved.package, self.run_id, provenance, self._evidence(approved)
        )
        self.registry.describe(version, self._description(approved, version.number))
        return version

    def _evidence(self, approved: Approved) -> dict[str, Any]:
        verdict, facts = approved.verdict, self.examiner.schedule.facts
        return {
            "speedup": approved.speedup,
            **approved.measurement.figures(),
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
            "kind": self.examiner.fleet.hardware.kind,
            **({ORIGIN_TAG: self.origin} if self.origin else {}),
            **self.environment,
        }

    def _description(self, approved: Approved, number: int) -> str:
        """In Markdown, for the MLflow UI."""
        hardware, bundle = self.examiner.fleet.hardware, self.examiner.bench.builder.bundle
        machine = (
            hardware.gpu.name if hardware.gpu else f"{len(hardware.cores)} cores of {hardware.cpu}"
        )
        source = f" of `{self.origin}`" if self.origin else ""
        return (
            f"`{approved.entrant.recipe}`{source}: **{approved.speedup:.2f}x** the original's speed "
            f"on {machine}. It {approved.verdict.reason}.\n\n"
            f'```\nmodel = mlflow.pyfunc.load_model("models:/{self.config.name}/{number}")\n'
            f"model.predict({'texts' if bundle.interface.text else 'rows'})\n```\n\n"
            f"The alias `champion{self.registry.suffix}` names the version to serve."
        )


def fetched(registry: Registry, version: Version, scratch: Path) -> Entrant:
    (folder := scratch / f"version-{version.number}").mkdir()
    registry.download(version, folder)
    return Entrant(version.provenance.recipe, version.provenance.variant, folder)
