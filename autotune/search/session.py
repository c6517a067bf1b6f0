"""A prepared workload with its study, its MLflow run and its registry: what any trial needs."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.agent.diagnosis import why_slower
from autotune.agent.evidence import Evidence
from autotune.backends.builder import Builder
from autotune.errors import InputError
from autotune.goal import goal_for
from autotune.host.hardware import library_versions
from autotune.search import pareto
from autotune.search.gate.examiner import Examiner
from autotune.search.gate.ledger import Ledger
from autotune.search.gate.schedule import Schedule
from autotune.search.outcome import Outcome
from autotune.search.preparation import Preparation
from autotune.search.progress import Progress
from autotune.search.promotion import Promoter, Promotion
from autotune.search.space import Plan, plan_recipes
from autotune.search.study import FORMAT, Entry, Study
from autotune.storage import digest
from autotune.tracking.registry import Registry
from autotune.tracking.runs import SearchRun
from autotune.trial import Bench, Result, Scored, scored


@dataclass(frozen=True)
class Session:
    preparation: Preparation
    plan: Plan
    bench: Bench
    schedule: Schedule
    study: Study
    run: SearchRun
    registry: Registry
    environment: dict[str, str]
    progress: Progress

    def record(self, result: Result, reason: str, evidence: Evidence) -> Entry:
        entry, builder = self.study.record(result, reason), self.bench.builder
        diagnosis = why_slower(result, evidence, builder.bundle.facts, builder.hardware)
        self.run.log_trial(entry.number, result, reason, diagnosis)
        self.progress.finished(entry.number, result)
        return entry

    @property
    def promoter(self) -> Promoter:
        ledger = Ledger(self.preparation.state.verdicts, self.schedule.facts.holdout_key)
        examiner = Examiner(self.bench, self.schedule, ledger)
        config = self.preparation.config
        return Promoter(config, examiner, self.registry, self.run.id, self.environment)

    def conclude(self, original: Scored, promotion: Promotion, exhausted: bool) -> Outcome:
        results: Sequence[Result] = [entry.result for entry in self.study.entries]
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
        )
        self.run.log_outcome(outcome.as_json(), outcome.metrics())
        return outcome


@contextlib.contextmanager
def open_session(
    preparation: Preparation,
    registry: Registry,
    progress: Progress,
    kind: str = "search",
    expected_study: str | None = None,
) -> Iterator[Session]:
    config, budget, state = preparation.config, preparation.budget, preparation.state
    bundle, hardware = preparation.bundle(), preparation.hardware
    plan = plan_recipes(preparation.space, config, hardware, bundle.facts)
    schedule = Schedule(goal_for(config, bundle.facts), bundle.facts, budget)
    by_size = config.objective == "memory"
    bench = Bench(
        Builder(bundle, hardware, by_size),
        preparation.confines,
        plan.request_rows,
        tuned_batches=config.objective == "throughput" or plan.original.batch_size > 1,
        needs_p99=config.limits.p99_ms is not None,
    )
    measured = (bundle.folder.name, hardware.describe(), bench.tuned_batches, by_size, plan)
    name = f"{config.name}-{digest(FORMAT, *measured)}"
    if expected_study not in (None, name):
        raise InputError(
            f"The model, data, space, hardware or libraries of {config.name} have changed since "
            "its search. Run `autotune search` again."
        )
    study = Study(state.studies_database, name, [*plan.recipes, plan.original], schedule.goal)
    environment = hardware.describe() | {f"version.{k}": v for k, v in library_versions().items()}
    settings = config.model_dump(exclude_none=True) | {"budget_s": budget.seconds}
    run = SearchRun(registry.client, state, config.name, name, settings, environment, kind)
    try:
        for entry in study.entries:
            run.log_trial(entry.number, entry.result, entry.reason)
        yield Session(
            preparation, plan, bench, schedule, study, run, registry, environment, progress
        )
    except BaseException as error:
        run.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    run.end("FINISHED")
