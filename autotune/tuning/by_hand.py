"""One more trial, or one promotion, that a person or a coding agent asks for."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autotune.agent.allowed import Wish
from autotune.agent.evidence import Evidence
from autotune.bench import Bench
from autotune.errors import InputError
from autotune.host.lock import OutOfTime
from autotune.host.sandbox import SandboxError
from autotune.state import State
from autotune.tracking.registry import Registry
from autotune.trial import Shortcuts, run_trial, scored
from autotune.tuning.budget import Budget, format_duration
from autotune.tuning.dossier import Dossier
from autotune.tuning.outcome import Outcome
from autotune.tuning.preparation import begin
from autotune.tuning.progress import Progress
from autotune.tuning.session import Session, open_registry, open_session
from autotune.tuning.study import Entry

LEAST_BUDGET_S = 600


def budget_for(dossier: Dossier) -> Budget:
    return Budget(max(dossier.budget_s, LEAST_BUDGET_S))


def try_recipe(dossier: Dossier, wish: Wish, state: State, progress: Progress) -> Entry:
    """It joins the search's study. A recipe that has been scored is not tried again."""
    with _resumed(dossier, state, progress, "try") as (session, evidence):
        allowed = session.plan.allowed(session.fleet.hardware, session.schedule.facts)
        if isinstance(recipe := allowed.recipe(wish), str):
            raise InputError(f"The space has no such recipe: {recipe}.")
        for entry in session.study.entries:
            if entry.result.recipe == recipe and entry.result.quality:
                return entry
        progress.phase(f"trying {recipe}")
        timeout_s = session.schedule.budget.trial_timeout_s
        confines = replace(session.bench.confines, timeout_s=timeout_s, log=state.log_of(recipe))
        shortcuts = Shortcuts(known=evidence.shortcuts(recipe, can_cascade=False).known)
        bench = replace(session.bench, confines=confines)
        result = session.fleet.run(run_trial, bench, [recipe], recipe, shortcuts)
        return session.record(result, "asked for", evidence)


def promote(dossier: Dossier, number: int, state: State, progress: Progress) -> Outcome:
    with _resumed(dossier, state, progress, "promote") as (session, evidence):
        entries = session.study.entries
        if number not in range(len(entries)):
            raise InputError(f"There is no trial {number}. The last is {len(entries) - 1}.")
        chosen, original = scored([entries[number].result]), evidence.original
        if not chosen or not original:
            raise InputError(f"Trial {number} failed or was not scored, so it cannot be promoted.")
        if not evidence.goal.has_hope(chosen[0]):
            raise InputError(f"Trial {number} misses the accuracy floor or a limit.")
        if evidence.cost(chosen[0]) >= evidence.cost(original):
            raise InputError(f"Trial {number} is no better than the original.")
        try:
            recipe = chosen[0].recipe  # which the cache may have dropped
            session.fleet.run(Bench.build, session.bench, [recipe], recipe)
        except SandboxError as error:
            raise InputError(f"Trial {number} can no longer be built: {error}") from None
        outcome = session.conclude(chosen, original, "choice")
        if dossier.outcome:
            dossier.outcome = _amended(dossier.outcome, outcome.as_json())
            dossier.save(state)
        return outcome


def _amended(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """A search's outcome, after one more variant has met the gate."""
    joined = {key: earlier[key] | now[key] for key in ("gate", "verdicts", "raced")}
    refused = [*now["refused"], *(each for each in earlier["refused"] if each not in now["gate"])]
    kept = {key: earlier[key] for key in ("exhausted", "elapsed_s", "run_id")}
    return (now if now["promoted"] else earlier) | joined | kept | {"refused": refused}


@contextlib.contextmanager
def _resumed(
    dossier: Dossier, state: State, progress: Progress, purpose: str
) -> Iterator[tuple[Session, Evidence]]:
    config, budget = dossier.config, budget_for(dossier)
    progress.phase("loading the model and data")
    with contextlib.ExitStack() as stack:
        preparation = stack.enter_context(begin(config, budget, state, dossier.budget_s))
        registry = Registry(open_registry(preparation).client, config.name, dossier.kind)
        fleets = stack.enter_context(preparation.fleets(progress.notice))
        fleet = next((e for e in fleets if e.hardware.kind == dossier.hardware.kind), fleets[0])
        session = stack.enter_context(
            open_session(
                preparation, fleet, registry, progress, len(fleets) > 1, purpose, dossier.study
            )
        )
        preparation.sandbox.close()
        results = (entry.result for entry in session.study.entries)
        try:
            yield session, Evidence(session.schedule.goal, session.plan.original, results)
        except OutOfTime:
            raise InputError(f"It took over {format_duration(budget.seconds)}.") from None
