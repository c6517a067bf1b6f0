"""Runs the gate's checks on real processes."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from autotune.bench import Bench
from autotune.cluster.fleet import Fleet
from autotune.host.sandbox import SandboxError
from autotune.measure.timing import Stint
from autotune.measure.turns import LEAST_SHARE, Turns
from autotune.recipe import Recipe
from autotune.storage import digest, folder_digest
from autotune.trial import Scored
from autotune.tuning.gate import packaging, procedures
from autotune.tuning.gate.accuracy import Verdict, judge_part
from autotune.tuning.gate.ledger import Ledger
from autotune.tuning.gate.procedures import Entrant
from autotune.tuning.gate.schedule import Schedule
from autotune.tuning.gate.walk import Walk, walk
from autotune.workload.bundle import Part

FIRST_TRY = 1.5  # times the spare time, while running late would lose nothing
_content = cache(folder_digest)


@dataclass(frozen=True)
class Examiner:
    bench: Bench
    schedule: Schedule
    ledger: Ledger
    fleet: Fleet

    def entrant(self, recipe: Recipe) -> Entrant:
        builder = self.bench.builder
        # Cuts follow timings and the clock, so a second build of one is another variant.
        content = _content(builder.artifact(recipe)) if recipe.is_cut else None
        made_from = (builder.bundle.folder.name, builder.hardware.describe(), recipe.numerics())
        return Entrant(recipe, digest(*made_from, content))

    def choose_finalists(self, results: Sequence[Scored], original: Scored) -> list[Scored]:
        """From the search rows alone, before the holdout is looked at."""
        schedule = self.schedule
        hopefuls = [
            each
            for each in schedule.hopefuls(results, original)
            if not (each.recipe.is_cut and self.bench.builder.unbuilt(each.recipe))
        ]
        chosen = schedule.finalists(hopefuls, original, schedule.budget.left_s)
        spare_s = (
            schedule.budget.left_s - schedule.walk_s(chosen) - schedule.finish_s(chosen, original)
        )
        tied = schedule.run_off(hopefuls)
        while tied and schedule.run_off_s(tied) > spare_s:
            tied.pop()
        if len(tied) < 2:
            return chosen
        retimed = self._retime(tied)
        # What lost to the run-off's entrants before must not win by having sat it out.
        slowest = max(map(schedule.cost, tied))
        others = [each for each in hopefuls if each not in tied and schedule.cost(each) > slowest]
        others += [each for each in chosen if each not in tied and each not in others]
        return schedule.finalists([*retimed, *others], original, schedule.budget.left_s)

    def walk(self, finalists: Sequence[Scored], original: Scored) -> Walk[Entrant]:
        """It leaves the least time that a promotion takes, at the pace that the host now has."""
        schedule, latest = self.schedule, original
        finish_s = schedule.finish_s(finalists, original, LEAST_SHARE)
        spent_s = expected_s = 0.0
        lossy = {self.entrant(each.recipe): each for each in finalists if not each.quality.exact}

        def pace() -> float:
            return max(1, spent_s / expected_s) if expected_s else 1

        def fits(finalist: Scored, later_s: float = 0.0) -> bool:
            spare_s = schedule.budget.left_s / pace() - finish_s - later_s
            known = self.ledger.verdict(self._key(self.entrant(finalist.recipe)))
            daring = FIRST_TRY if latest is original else 1
            return known is not None or schedule.judging_s(finalist) <= daring * spare_s

        def judge(entrant: Entrant) -> Verdict:
            nonlocal spent_s, expected_s, latest
            # With time for only one of those that are left, it goes to the one that promises most.
            left = filter(fits, finalists[finalists.index(finalist := lossy[entrant]) :])
            rival = max(left, key=lambda each: schedule.promise(each, latest), default=finalist)
            if not fits(finalist, 0 if rival is finalist else schedule.judging_s(rival)):
                return Verdict("failed", "the budget left no time to check it")
            started, verdict = time.monotonic(), self.judge(entrant)
            spent_s += time.monotonic() - started
            expected_s += schedule.judging_s(finalist)
            latest = finalist  # passed or not, since no verdict may steer the order
            return verdict

        if walking := list(lossy) or [self.entrant(each.recipe) for each in finalists]:
            self.ledger.note_walk(list(map(self._key, walking)))
        walked = walk(lossy, judge)
        for exact in [each for each in finalists if each.quality.exact and not walked.passed]:
            entrant = self.entrant(exact.recipe)
            verdict = self.judge(entrant) if fits(exact) else self._judge_equality(entrant)
            walked.verdicts[entrant] = verdict
            walked.passed += [entrant] if verdict.status == "passed" else []
        walked.pace = pace()
        return walked

    def judge(self, entrant: Entrant) -> Verdict:
        if known := self.ledger.verdict(self._key(entrant)):
            return known
        try:
            verdict: Verdict = self.assess(entrant, self.bench.builder.bundle.holdout, judge_part)
        except SandboxError as error:
            return Verdict("failed", f"it fails on the holdout: {error}")
        self.ledger.store(self._key(entrant), verdict)
        return verdict

    def assess(self, entrant: Entrant, rows: Part, assessor: Callable[..., Any]) -> Any:
        floor = self.schedule.goal.floor
        return self._run(procedures.assess, [entrant], entrant, rows, assessor, floor)

    def _judge_equality(self, entrant: Entrant) -> Verdict:
        verdict: Verdict = self._run(procedures.judge_equality, [entrant], entrant.recipe)
        return verdict

    def race(
        self, entrants: Sequence[Entrant], stint: Stint, rows: Part, within_s: float = math.inf
    ) -> Mapping[Entrant, Turns]:
        """Leaves out any that does not load."""
        raced = self._run(procedures.race, entrants, entrants, stint, rows, within_s)
        return {entrants[at]: turns for at, turns in raced.items()}

    def package(self, entrant: Entrant, path: Path, error_limits: dict[str, float]) -> str | None:
        """Returns what is wrong with the package."""
        packaging.package(self.bench, entrant.recipe, path)
        fault: str | None = self._run(
            packaging.package_fault, [entrant], entrant.recipe, path, error_limits
        )
        return fault

    def _run(
        self, procedure: Callable[..., Any], entrants: Sequence[Entrant], *arguments: Any
    ) -> Any:
        built = [each.recipe for each in entrants if not each.package]
        return self.fleet.run(procedure, self.bench, built, *arguments)

    def _retime(self, tied: Sequence[Scored]) -> list[Scored]:
        """Ordered by a timing in turns, on the scale of the search's own timings."""
        entrants = {self.entrant(each.recipe): each for each in tied}
        try:
            rows = self.bench.builder.bundle.search
            raced = self.race(list(entrants), self.schedule.run_off_stint, rows)
        except SandboxError:
            return list(tied)
        typical = {
            entrant: geometric_mean(turns.rounds_ms_per_row) for entrant, turns in raced.items()
        }
        retimed = []
        for entrant, ms_per_row in typical.items():
            scale = geometric_mean(
                self.schedule.cost(entrants[each]) / typical[each] for each in typical
            )
            measurement = entrants[entrant].measurement
            mean_ms = ms_per_row * scale * measurement.timing.rows_per_call
            timing = replace(measurement.timing, mean_ms=mean_ms)
            measurement = replace(measurement, timing=timing, slowdown=1.0)
            retimed.append(replace(entrants[entrant], measurement=measurement))
        return retimed

    def _key(self, entrant: Entrant) -> str:
        facts = self.schedule.facts
        return digest(
            entrant.variant, facts.scoring, self.schedule.goal.floor, facts.rows["holdout"]
        )
