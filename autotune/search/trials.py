"""Keeps the workers busy with trials until only the gate's time is left."""

import math
import time
from dataclasses import replace

from autotune.agent.advisor import Advisor
from autotune.agent.planner import Planner
from autotune.backends import cache, cuts
from autotune.cluster.pool import Pool
from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.search import pareto
from autotune.search.session import Session
from autotune.trial import Bench, Result, scored

POLL_S, TRIM_EVERY_S = 0.25, 10


class Trials:
    def __init__(
        self, session: Session, planner: Planner, advisor: Advisor | None, bench: Bench, slots: int
    ) -> None:
        self.planner = planner
        self._session = session
        self._advisor = advisor
        self._bench = bench
        self._slots = slots
        self._reasons: dict[Recipe, str] = {}
        self._trimmed = -math.inf
        for entry in session.study.entries:
            if not self._deserves_another_try(entry.result):
                planner.observe(entry.result)

    def work(self, pool: Pool | None = None) -> bool:
        """Returns whether the planner ran out of trials before the time did."""
        try:
            return self._work(pool or Pool())
        finally:
            if self._advisor and self._advisor.is_waiting:
                self._session.progress.notice("The LLM had not answered when the trials ended.")

    def _work(self, pool: Pool) -> bool:
        while (cutoff := self._cutoff()) > time.monotonic():
            self._take_advice()
            self._fill(pool, cutoff - time.monotonic())
            if not pool.running:
                return True
            self._trim_cache(pool)
            if self._advisor:
                self._advisor.consult(self.planner.evidence)
            while (result := pool.collect(POLL_S)) is None:
                if time.monotonic() > cutoff:
                    return False
                self._take_advice()
            self._finish(result)
        return False

    def _deserves_another_try(self, result: Result) -> bool:
        """The original always does, and so does a timeout under a much shorter budget."""
        if not result.failure:
            return False
        timeout_s = self._bench.confines.timeout_s
        was_rushed = 2 * (result.failure.timeout_s or timeout_s) <= timeout_s
        return was_rushed or result.recipe == self._session.plan.original

    def _cutoff(self) -> float:
        schedule, evidence = self._session.schedule, self.planner.evidence
        if (original := evidence.original) is None:
            return schedule.budget.deadline
        self._session.progress.leading(evidence.leaders()[0], original)
        return schedule.budget.deadline - schedule.reserve_s(scored(evidence.notable), original)

    def _take_advice(self) -> None:
        answers = self._advisor.collect(self.planner.evidence) if self._advisor else ()
        for exchange, proposals, notice in answers:
            self.planner.advice += proposals
            self._session.run.log_exchange(exchange.number, vars(exchange))
            self._session.progress.notice(notice)

    def _fill(self, pool: Pool, seconds_left: float) -> None:
        session, busy = self._session, pool.running
        while len(busy) < self._slots and (proposal := self.planner.propose(busy, seconds_left)):
            self._reasons[proposal.recipe] = proposal.reason
            busy.append(proposal.recipe)
        for recipe in busy[len(pool.running) :]:
            confines = replace(self._bench.confines, log=session.preparation.state.log_of(recipe))
            # A lone trial stays so, since trials start only when one ends. Cuts wait for a survey.
            steps = self._bench.builder.steps_left(recipe)
            if len(busy) == 1 or any(step.function is cuts.survey for step in steps):
                confines = replace(confines, threads=None)
            shortcuts = self.planner.evidence.shortcuts(recipe, session.schedule.facts.can_cascade)
            pool.submit(replace(self._bench, confines=confines), recipe, shortcuts)
        session.study.note_running(pool.running)
        session.progress.running(pool.running)

    def _trim_cache(self, pool: Pool) -> None:
        if time.monotonic() < self._trimmed + TRIM_EVERY_S:
            return
        builder, evidence = self._bench.builder, self.planner.evidence
        hopefuls = list(filter(evidence.goal.has_hope, scored(evidence.notable)))
        finalists = [*evidence.leaders(), *pareto.near_ties(hopefuls, evidence.cost)]
        needed = [*pool.running, *(each.recipe for each in finalists)]
        folders = [folder for recipe in needed for folder in builder.folders(recipe)]
        cache.trim(builder.bundle.folder.parent, {builder.bundle.folder, *folders})
        self._trimmed = time.monotonic()

    def _finish(self, result: Result) -> None:
        self._session.record(result, self._reasons.pop(result.recipe), self.planner.evidence)
        self.planner.observe(result)
        if result.recipe == self._session.plan.original and result.failure:
            short = result.failure.kind == "timeout"
            problem = "The budget is too short to measure the original"
            raise InputError(
                f"{problem if short else 'The original fails'}: {result.failure.cause}."
            )
