"""Measures a champion again, in turns with its original, and tells a regression from noise."""

import contextlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from autotune.config import Config
from autotune.errors import InputError
from autotune.host.lock import OutOfTime
from autotune.host.sandbox import SandboxError
from autotune.measure.quality import assess, most_kept
from autotune.measure.turns import Turns
from autotune.state import State
from autotune.storage import unfinished_name
from autotune.tracking import store
from autotune.tracking.registry import ORIGIN_TAG, Registry, Version
from autotune.tuning import dossier
from autotune.tuning.budget import Budget, format_duration
from autotune.tuning.gate import speed
from autotune.tuning.gate.examiner import Examiner
from autotune.tuning.gate.procedures import Entrant
from autotune.tuning.preparation import begin
from autotune.tuning.progress import Progress
from autotune.tuning.promotion import fetched
from autotune.tuning.session import lay_out
from autotune.workload.bundle import Part
from autotune.workload.metrics import Outputs, Scoring, all_finite

TOLERATED_LOSS = 0.25  # of the speed-up; a shared host moves it by less
RACES = 3  # in fresh processes, all of which must show the loss


@dataclass
class Checked:
    name: str
    version: int
    recorded_speedup: float
    speedup: float | None = None
    accuracy_kept: float | None = None
    regressions: dict[str, str] = field(default_factory=dict)  # by aspect

    def sentence(self) -> str:
        champion = f"The champion of {self.name}, version {self.version},"
        if self.regressions:
            return f"{champion} has regressed: {'; '.join(self.regressions.values())}."
        return (
            f"{champion} holds: {self.speedup:.2f}x the original's speed against "
            f"{self.recorded_speedup:.2f}x when it was promoted, and {self.accuracy_kept:.2%} of its score."
        )


def check(config: Config, budget: Budget, state: State, progress: Progress) -> Checked:
    registry = Registry(store.connect_existing(state), config.name)
    champion = registry.required("champion")
    made = {"target": champion.provenance.target, "objective": champion.provenance.objective}
    config = config.model_copy(update=made | {"model": champion.tags.get(ORIGIN_TAG, config.model)})
    # With the search's own rows, where they are still in the cache.
    searched = config.name in dossier.names(state) and dossier.load(state, config.name)
    progress.phase("loading the model and data, and running the original")
    with contextlib.ExitStack() as stack:
        sized_for_s = min(searched.budget_s, 2 * budget.seconds) if searched else None
        preparation = stack.enter_context(begin(config, budget, state, sized_for_s))
        fleets = stack.enter_context(preparation.fleets(progress.notice))
        fleet = next((e for e in fleets if e.hardware.kind == champion.tags.get("kind")), fleets[0])
        plan, examiner = lay_out(preparation, fleet)
        preparation.sandbox.close()
        scratch = tempfile.TemporaryDirectory(prefix=unfinished_name(), dir=state.cache)
        entrant = fetched(registry, champion, Path(stack.enter_context(scratch)))
        checked = Checked(config.name, champion.number, champion.speedup)
        try:
            progress.phase("scoring the champion")
            _check_accuracy(checked, examiner, entrant)
            progress.phase("timing in turns with the original")
            _check_speed(checked, examiner, champion, entrant, examiner.entrant(plan.original))
        except OutOfTime:
            raise InputError(f"The check took over {format_duration(budget.seconds)}.") from None
        return checked


def kept_and_most(scoring: Scoring, rows: Part, outputs: Outputs, _: float) -> tuple[float, float]:
    """The share of the score that it keeps, and the most that luck in the rows could hide."""
    if not all_finite(outputs):
        return 0.0, 0.0
    return assess(scoring, rows, outputs).kept, most_kept(scoring, rows, outputs)


def _check_accuracy(checked: Checked, examiner: Examiner, entrant: Entrant) -> None:
    floor, holdout = examiner.schedule.goal.floor, examiner.bench.builder.bundle.holdout
    try:
        checked.accuracy_kept, most = examiner.assess(entrant, holdout, kept_and_most)
    except SandboxError as error:
        checked.regressions["accuracy"] = f"it fails: {error}"
        return
    if most < floor:
        said = f"it keeps {checked.accuracy_kept:.2%} of the score, clearly under {floor:.2%}"
        checked.regressions["accuracy"] = said


def _check_speed(
    checked: Checked, examiner: Examiner, champion: Version, entrant: Entrant, original: Entrant
) -> None:
    holdout, losses = examiner.bench.builder.bundle.holdout, None
    for _ in range(RACES):
        raced = examiner.race([original, entrant], examiner.schedule.final_stint, holdout)
        if original not in raced:
            raise InputError(
                "The original does not load, so the champion cannot be timed beside it."
            )
        if entrant not in raced:
            checked.regressions.setdefault("accuracy", "it does not load")
            return
        checked.speedup = speed.speedup(raced[entrant], raced[original])
        found = regressions(champion, raced[entrant], raced[original])
        losses = {aspect: found[aspect] for aspect in found if losses is None or aspect in losses}
        if not losses:
            return
    checked.regressions |= losses or {}


def regressions(champion: Version, now: Turns, original: Turns) -> Mapping[str, str]:
    found = {}
    if speed.speedup_bounds(now, original)[1] < (1 - TOLERATED_LOSS) * champion.speedup:
        ratio = speed.speedup(now, original)
        found["speed"] = (
            f"it runs at {ratio:.2f}x the original's speed, not {champion.speedup:.2f}x"
        )
    was_mb, is_mb = float(champion.tags["memory_mb"]), now.measurement.memory_mb
    if champion.provenance.objective == "memory" and (1 - TOLERATED_LOSS) * is_mb > was_mb:
        found["memory"] = f"it takes {is_mb:.0f} MB, not {was_mb:.0f}"
    return found
