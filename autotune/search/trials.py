"""Keeps the workers busy with trials until only the gate's time is left."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.agent.planner import Planner
from autotune.backends import cache
from autotune.cluster.pool import Pool
from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.search import pareto
from autotune.search.gate.schedule import Schedule
from autotune.search.progress import Progress
from autotune.search.space import Plan
from autotune.search.study import Study
from autotune.tracking.runs import SearchRun
from autotune.trial import Bench, Result, Scored, scored

POLL_S = 0.25


@dataclass(frozen=True)
class Trials:
    plan: Plan
    study: Study
    bench: Bench
    schedule: Schedule
    run: SearchRun
    logs: Path
    progress: Progress

    @property
    def results(self) -> list[Result]:
        """Without timeouts under a much shorter budget, which deserve another try."""
        timeout_s = self.bench.confines.timeout_s
        return [
            result
            for entry in self.study.entries
            if not (failure := (result := entry.result).failure)
            or (
                2 * (failure.timeout_s or timeout_s) > timeout_s
                and result.recipe != self.plan.original
            )
        ]

    @property
    def original(self) -> Scored | None:
        return next(
            (each for each in scored(self.results) if each.recipe == self.plan.original), None
        )

    def work(self, slots: int) -> bool:
        """Returns whether everything worth trying was tried."""
        builder, study, pool = self.bench.builder, self.study, Pool()
        plan, goal = self.plan, self.schedule.goal
        planner = Planner(plan.recipes, plan.ladders, plan.original, goal, builder, study.sample)
        reasons = {}
        while True:
            results, original = self.results, self.original
            leaders = self._leaders(original)
            if original:
                self.progress.leading(leaders[0], original)
            cutoff = self.schedule.budget.deadline
            cutoff -= self.schedule.reserve_s(scored(results), original) if original else 0
            if (left_s := cutoff - time.monotonic()) < 0:
                return False
            busy = pool.running
            while len(busy) < slots and (
                proposal := planner.propose(results, leaders, busy, left_s, study.interrupted)
            ):
                reasons[proposal.recipe] = proposal.reason
                busy.append(proposal.recipe)
            for recipe in busy[len(pool.running) :]:
                self._submit(pool, recipe, results, alone=len(busy) == 1)
            study.note_running(pool.running)
            self.progress.running(pool.running)
            if not pool.running:
                return True
            front = pareto.near_ties(
                list(filter(goal.has_hope, scored(results))), self.schedule.cost
            )
            needed = [*pool.running, *(each.recipe for each in [*leaders, *front])]
            folders = [folder for recipe in needed for folder in builder.folders(recipe)]
            cache.trim(builder.bundle.folder.parent, {builder.bundle.folder, *folders})
            while (result := pool.collect(POLL_S)) is None:
                if time.monotonic() > cutoff:
                    return False
            entry = study.record(result, reasons[result.recipe])
            self.run.log_trial(entry.number, entry.result, entry.reason)
            self.progress.finished(entry.number, result)
            if result.recipe == self.plan.original and result.failure:
                short = result.failure.kind == "timeout"
                problem = (
                    "The budget is too short to measure the original"
                    if short
                    else "The original fails"
                )
                raise InputError(f"{problem}: {result.failure.cause}.")

    def _leaders(self, original: Scored | None) -> list[Scored]:
        """The likeliest champions, best first: one for each way of computing."""
        if original is None:
            return []
        hopefuls = [
            each
            for each in self.schedule.hopefuls(scored(self.results), original)
            if not each.recipe.is_cut or each.quality.regret() <= self.schedule.goal.allowed_loss
        ]
        best: dict[tuple[object, ...], Scored] = {}
        for each in sorted([*hopefuls, original], key=self.schedule.cost):
            best.setdefault(
                (
                    each.recipe.runtime,
                    each.recipe.quantization,
                    each.recipe.is_cut,
                    each.quality.exact,
                ),
                each,
            )
        return list(best.values())

    def _submit(self, pool: Pool, recipe: Recipe, results: list[Result], alone: bool) -> None:
        same = (
            each.quality for each in scored(results) if each.recipe.numerics() == recipe.numerics()
        )
        log = self.logs / f"{str(recipe).replace(' ', '_')}.log"
        confines = replace(self.bench.confines, log=log)
        if alone:  # and it stays so, since trials start only when one ends
            confines = replace(confines, threads=None)
        pool.submit(replace(self.bench, confines=confines), recipe, next(same, None))
