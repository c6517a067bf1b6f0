"""Keeps the workers busy with trials until only the gate's time is left."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from autotune.agent.advisor import Advisor
from autotune.agent.planner import Planner
from autotune.backends import cache
from autotune.cluster.fleet import MAX_SLOTS
from autotune.cluster.nodes import Node
from autotune.cluster.pool import Pool
from autotune.errors import InputError
from autotune.recipe import Recipe
from autotune.trial import Result, scored
from autotune.tuning import pareto
from autotune.tuning.session import Session

POLL_S, TRIM_EVERY_S = 0.25, 10
BUILD_MEMORY_MB, BUILD_COPIES = 2000, 12  # a build's libraries, and its copies of the weights


class Trials:
    def __init__(self, session: Session, planner: Planner, advisor: Advisor | None) -> None:
        self.planner = planner
        self._session = session
        self._advisor = advisor
        self._timeout_s = session.schedule.budget.trial_timeout_s
        self._reasons: dict[Recipe, str] = {}
        self._trimmed = -math.inf
        for entry in session.study.entries:
            if not self._deserves_another_try(entry.result):
                planner.observe(entry.result)

    def work(self) -> bool:
        """Returns whether the planner ran out of trials before the time did."""
        try:
            bench = self._session.bench
            bench = replace(bench, confines=replace(bench.confines, timeout_s=self._timeout_s))
            with self._session.fleet.warmed(bench) as self._bench, Pool() as pool:
                return self._work(pool)
        finally:
            if self._advisor and self._advisor.is_waiting:
                self._session.progress.notice("The LLM had not answered when the trials ended.")

    def _work(self, pool: Pool) -> bool:
        fleet = self._session.fleet
        while (cutoff := self._cutoff()) > time.monotonic():
            self._take_advice()
            self._fill(pool, nodes := fleet.nodes(), cutoff - time.monotonic())
            if nodes and not pool.running:
                return True
            self._trim_cache(pool)
            if self._advisor:
                self._advisor.consult(self.planner.evidence)
            running = pool.running
            while pool.running == running and fleet.nodes() == nodes:
                if fleet.stop.is_set():
                    raise KeyboardInterrupt
                if time.monotonic() > cutoff:
                    return False
                self._take_advice()
                wait_s = POLL_S
                while result := pool.collect(wait_s):
                    self._finish(result)
                    wait_s = 0
        return False

    def _deserves_another_try(self, result: Result) -> bool:
        """The original always does, and so does a timeout under a much shorter budget."""
        if not result.failure:
            return False
        was_rushed = 2 * (result.failure.timeout_s or self._timeout_s) <= self._timeout_s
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

    def _fill(self, pool: Pool, nodes: Sequence[Node], seconds_left: float) -> None:
        session, busy, on_cluster = self._session, pool.running, len(nodes) > 1
        planned = {node: pool.running_on(node) for node in nodes}
        recovers = session.bench.builder.recovery_left_s

        def is_vacant(node: Node) -> bool:
            return len(planned[node]) < self._slots(node) and not any(map(recovers, planned[node]))

        vacant = list(filter(is_vacant, nodes))
        while vacant:
            node = min(vacant, key=lambda each: len(planned[each]))
            proposal = self.planner.propose(
                busy, seconds_left, planned[node] if on_cluster else None
            )
            if not proposal:  # nor is there one for a busier node
                break
            self._reasons[recipe := proposal.recipe] = proposal.reason
            busy.append(recipe)
            planned[node].append(recipe)
            if on_cluster:
                self._start(pool, node, recipe, alone=bool(recovers(recipe)))
            if not is_vacant(node):
                vacant.remove(node)
        # On one machine, trials start once it is known how many share it.
        for recipe in busy[len(pool.running) :]:
            self._start(pool, nodes[0], recipe, alone=len(busy) == 1)
        session.study.note_running(pool.running)
        session.progress.running(pool.running)

    def _slots(self, node: Node) -> int:
        """How many trials run at once. Much of a build uses one core."""
        hardware, facts = node.hardware, self._session.schedule.facts
        fit = int(hardware.memory_mb // (BUILD_MEMORY_MB + BUILD_COPIES * facts.weights_mb))
        return max(1, min(fit, node.gpus if hardware.gpu else min(MAX_SLOTS, len(hardware.cores))))

    def _start(self, pool: Pool, node: Node, recipe: Recipe, alone: bool) -> None:
        session, slots = self._session, self._slots(node)
        bench, log = self._bench, session.preparation.state.log_of(recipe)
        whole = node.hardware.confines(log, bench.confines.deadline)
        # A lone trial stays so, since trials start only when one ends.
        alone = alone or any(step.awaited for step in bench.builder.steps_left(recipe))
        threads = None if alone else max(1, len(whole.cores) // slots)
        share = replace(
            whole, threads=threads, memory_mb=whole.memory_mb / slots, timeout_s=self._timeout_s
        )
        shortcuts = self.planner.evidence.shortcuts(recipe, session.schedule.facts.can_cascade)
        pool.submit(node, replace(bench, confines=share), recipe, shortcuts)

    def _trim_cache(self, pool: Pool) -> None:
        if time.monotonic() < self._trimmed + TRIM_EVERY_S:
            return
        builder, evidence = self._session.bench.builder, self.planner.evidence
        hopefuls = list(filter(evidence.goal.has_hope, scored(evidence.notable)))
        finalists = [*evidence.leaders(), *pareto.near_ties(hopefuls, evidence.cost)]
        needed = [*pool.running, *(each.recipe for each in finalists)]
        folders = [folder for recipe in needed for folder in builder.folders(recipe)]
        cache.trim(builder.bundle.folder.parent, {builder.bundle.folder, *folders})
        self._trimmed = time.monotonic()

    def _finish(self, result: Result) -> None:
        evidence = self.planner.evidence
        entry = self._session.record(result, self._reasons.pop(result.recipe), evidence)
        self.planner.observe(entry.result)
        for leader in evidence.leaders()[:1]:
            if leader.recipe == result.recipe:
                self._session.run.log_leader(entry.number, leader.measurement)
        if result.recipe == self._session.plan.original and result.failure:
            short = result.failure.kind == "timeout"
            problem = "The budget is too short to measure the original"
            raise InputError(
                f"{problem if short else 'The original fails'}: {result.failure.cause}."
            )
