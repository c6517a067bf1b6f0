"""A prepared workload on one kind of hardware, with its study, its MLflow run and its registry."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.agent.diagnosis import why_slower
from autotune.agent.evidence import Evidence
from autotune.backends.builder import Builder
from autotune.bench import Bench
from autotune.cluster.fleet import Fleet
from autotune.errors import InputError
from autotune.goal import goal_for
from autotune.host.hardware import library_versions
from autotune.storage import digest
from autotune.tracking import store
from autotune.tracking.outage import patient
from autotune.tracking.registry import Registry
from autotune.tracking.runs import SearchRun
from autotune.trial import Result, Scored, scored
from autotune.tuning import pareto
from autotune.tuning.gate.examiner import Examiner
from autotune.tuning.gate.ledger import Ledger
from autotune.tuning.gate.schedule import Schedule
from autotune.tuning.outcome import Outcome
from autotune.tuning.preparation import Preparation
from autotune.tuning.progress import Progress
from autotune.tuning.promotion import Mandate, Promoter
from autotune.tuning.space import Plan, plan_recipes
from autotune.tuning.study import FORMAT, Entry, Study


@dataclass(frozen=True)
class Session:
    preparation: Preparation
    plan: Plan
    examiner: Examiner
    study: Study
    run: SearchRun
    promoter: Promoter
    progress: Progress

    @property
    def bench(self) -> Bench:
        return self.examiner.bench

    @property
    def schedule(self) -> Schedule:
        return self.examiner.schedule

    @property
    def fleet(self) -> Fleet:
        return self.examiner.fleet

    def record(self, result: Result, reason: str, evidence: Evidence) -> Entry:
        entry, builder = self.study.record(result, reason), self.bench.builder
        diagnosis = why_slower(entry.result, evidence, builder.bundle.facts, builder.hardware)
        self.run.log_trial(entry.number, entry.result, reason, diagnosis)
        self.progress.finished(entry.number, entry.result)
        return entry

    def conclude(
        self,
        hopefuls: Sequence[Scored],
        original: Scored,
        mandate: Mandate,
        exhausted: bool = False,
    ) -> Outcome:
        """Through the gate, to the registry."""
        self.run.flush()  # which would disturb the gate's timings
        promotion = self.promoter.promote(hopefuls, original, self.progress.phase, mandate)
        if winner := promotion.decision.winner:
            self.bench.builder.bequeath_cuts(winner.entrant.recipe)
        results = [entry.result for entry in self.study.entries]
        outcome = Outcome(
            self.preparation.config.name,
            self.study.name,
            self.run.id,
            self.schedule.facts,
            trials=len(results),
            failed=sum(result.failure is not None for result in results),
            exhausted=exhausted,
            elapsed_s=time.monotonic() - self.preparation.budget.started,
            original=original,
            front=pareto.study_front(scored(results), self.schedule.goal),
            promotion=promotion,
            left_out=self.plan.left_out,
            suffix=self.promoter.registry.suffix,
        )
        self.run.log_outcome(outcome.as_json(), outcome.metrics())
        return outcome


def open_registry(preparation: Preparation) -> Registry:
    client = patient(store.connect(preparation.state), preparation.budget.deadline)
    return Registry(client, preparation.config.name)


def lay_out(preparation: Preparation, fleet: Fleet) -> tuple[Plan, Examiner]:
    config, budget, state = preparation.config, preparation.budget, preparation.state
    bundle, hardware = preparation.bundle(), fleet.hardware
    plan = plan_recipes(preparation.space, config, hardware, bundle.facts)
    bench = Bench(
        Builder(bundle, hardware, prunes_by_size=config.objective == "memory"),
        hardware.confines(state.log, budget.deadline),
        plan.request_rows,
        tuned_batches=config.objective == "throughput" or plan.original.batch_size > 1,
        needs_p99=config.limits.p99_ms is not None,
    )
    schedule = Schedule(goal_for(config, bundle.facts), bundle.facts, budget)
    return plan, Examiner(bench, schedule, Ledger(state.verdicts, bundle.facts.holdout_key), fleet)


@contextlib.contextmanager
def open_session(
    preparation: Preparation,
    fleet: Fleet,
    registry: Registry,
    progress: Progress,
    mixed: bool = False,
    purpose: str = "search",
    expected_study: str | None = None,
) -> Iterator[Session]:
    config, state = preparation.config, preparation.state
    plan, examiner = lay_out(preparation, fleet)
    bench, machine = examiner.bench, fleet.hardware.describe()
    builder = bench.builder
    measured = (
        builder.bundle.folder.name,
        machine,
        bench.tuned_batches,
        builder.prunes_by_size,
        plan,
    )
    name = f"{config.name}-{digest(FORMAT, *measured)}"
    if expected_study not in (None, name):
        raise InputError(
            f"The model, data, space, hardware or libraries of {config.name} have changed since "
            "its search. Run `autotune search` again."
        )
    study = Study(
        state.studies_database, name, [*plan.recipes, plan.original], examiner.schedule.goal
    )
    environment = machine | {f"version.{k}": v for k, v in library_versions().items()}
    settings = config.model_dump(exclude_none=True) | {"budget_s": preparation.budget.seconds}
    title = f"{purpose} on {fleet.hardware.kind}" if mixed else purpose
    run = SearchRun(registry.client, state, config.name, name, settings, environment, title)
    promoter = Promoter(config, examiner, registry, run.id, environment, preparation.origin, mixed)
    try:
        for entry in study.entries:
            run.log_trial(entry.number, entry.result, entry.reason)
        yield Session(preparation, plan, examiner, study, run, promoter, progress)
    except BaseException as error:
        run.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    run.end()
