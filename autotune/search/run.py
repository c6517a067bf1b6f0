"""One search, from config to registry."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from autotune.backends.builder import Builder
from autotune.cluster import connection
from autotune.goal import Goal, search_floor
from autotune.host.hardware import Hardware, library_versions
from autotune.search import pareto
from autotune.search.gate.examiner import Examiner
from autotune.search.gate.ledger import Ledger
from autotune.search.gate.schedule import Schedule
from autotune.search.outcome import Outcome
from autotune.search.preparation import Preparation, too_short
from autotune.search.progress import Progress
from autotune.search.promotion import Promoter
from autotune.search.space import plan_recipes
from autotune.search.study import FORMAT, Study
from autotune.search.trials import Trials
from autotune.storage import digest
from autotune.tracking import store
from autotune.tracking.registry import Registry
from autotune.tracking.runs import SearchRun
from autotune.trial import Bench, scored
from autotune.workload.bundle import Facts

MAX_SLOTS = 4  # timings take turns, so more builds than this would only wait
BUILD_MEMORY_MB, BUILD_COPIES = 2000, 12  # a build's libraries, and its copies of the weights


def search(preparation: Preparation, progress: Progress) -> Outcome:
    config, budget, state = preparation.config, preparation.budget, preparation.state
    hardware, confines = preparation.hardware, preparation.confines
    # The services start while the workload is prepared.
    client = store.connect(state)
    registry = Registry(client, config.name)
    registry.champion(hardware.target)
    preparation.raise_if_failed()
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.ExitStack())
        cluster.enter_context(connection.connect(MAX_SLOTS))
        bundle = preparation.bundle()
        facts = bundle.facts
        progress.notice(_describe(facts))
        plan = plan_recipes(preparation.space, config, hardware, facts)
        floor = config.accuracy_floor
        goal = Goal(config.objective, floor, config.limits, search_floor(floor, facts))
        schedule = Schedule(goal, facts, budget)
        by_size = config.objective == "memory"
        bench = Bench(
            Builder(bundle, hardware, by_size),
            confines,
            plan.request_rows,
            tuned_batches=config.objective == "throughput" or plan.original.batch_size > 1,
            needs_p99=config.limits.p99_ms is not None,
        )
        measured = (bundle.folder.name, hardware.describe(), bench.tuned_batches, by_size, plan)
        study_name = f"{config.name}-{digest(FORMAT, *measured)}"
        study = Study(state.studies_database, study_name, [*plan.recipes, plan.original], goal)
        environment = hardware.describe() | {
            f"version.{k}": v for k, v in library_versions().items()
        }
        settings = config.model_dump(exclude_none=True) | {"budget_s": budget.seconds}
        run = SearchRun(client, state, config.name, study.name, settings, environment)
        stack.enter_context(_ending(run))
        for entry in study.entries:
            run.log_trial(entry.number, entry.result, entry.reason)
        if study.entries:
            progress.notice(f"Resuming a study with {len(study.entries)} finished trials.")

        progress.phase("searching")
        slots = _slots(hardware, facts)
        shared = replace(
            confines,
            threads=len(hardware.cores) // slots,
            memory_mb=confines.memory_mb / slots,
            timeout_s=budget.trial_timeout_s,
        )
        trials = Trials(
            plan, study, replace(bench, confines=shared), schedule, run, state.logs, progress
        )
        exhausted = trials.work(slots)
        cluster.close()
        progress.running([])
        if (original := trials.original) is None:
            raise too_short(budget)

        results = scored(trials.results)
        examiner = Examiner(bench, schedule, Ledger(state.verdicts, facts.holdout_key))
        promoter = Promoter(config, examiner, registry, run.id, environment)
        promotion = promoter.promote(results, original, progress.phase)
        outcome = Outcome(
            config.name,
            study.name,
            run.id,
            facts,
            trials=len(study.entries),
            failed=sum(entry.result.failure is not None for entry in study.entries),
            exhausted=exhausted,
            elapsed_s=time.monotonic() - budget.started,
            original=original,
            front=pareto.study_front(results, goal),
            promotion=promotion,
        )
        run.log_outcome(outcome.as_json(), outcome.metrics())
        return outcome


def _slots(hardware: Hardware, facts: Facts) -> int:
    """How many trials run at once. Much of a build uses one core."""
    fit = int(hardware.memory_mb // (BUILD_MEMORY_MB + BUILD_COPIES * facts.weights_mb))
    return 1 if hardware.gpu else max(1, min(MAX_SLOTS, len(hardware.cores), fit))


def _describe(facts: Facts) -> str:
    rows, metric = facts.rows["holdout"], facts.scoring.metric_name
    if facts.labelled:
        text = f"The original's {metric} is {facts.original_score:.4f} on {rows:,} holdout rows."
    else:
        text = f"No labels in use: variants are judged by {metric} on {rows:,} holdout rows."
    if facts.scoring.metric == "relative_error":
        text += " For class scores set `metric: agreement`, for embeddings `metric: cosine`."
    if rows < facts.holdout_available:
        text += f" A longer budget would use up to {facts.holdout_available:,}."
    return text


@contextlib.contextmanager
def _ending(run: SearchRun) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        run.end("KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED")
        raise
    run.end("FINISHED")
