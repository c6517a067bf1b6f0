"""One more trial, or one promotion, that a person or a coding agent asks for."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from autotune.agent.allowed import Wish
from autotune.agent.evidence import Evidence
from autotune.errors import InputError
from autotune.host.lock import OutOfTime
from autotune.host.sandbox import SandboxError
from autotune.search.budget import Budget, format_duration
from autotune.search.dossier import Dossier
from autotune.search.outcome import Outcome
from autotune.search.preparation import begin
from autotune.search.progress import Progress
from autotune.search.session import Session, open_session
from autotune.search.study import Entry
from autotune.state import State
from autotune.tracking import store
from autotune.tracking.registry import Registry
from autotune.trial import Shortcuts, run_trial, scored

LEAST_BUDGET_S = 600


def budget_for(dossier: Dossier) -> Budget:
    return Budget(max(dossier.budget_s, LEAST_BUDGET_S))


def try_recipe(dossier: Dossier, wish: Wish, state: State, progress: Progress) -> Entry:
    """It joins the search's study. A recipe that has been scored is not tried again."""
    with _resumed(dossier, state, progress, "try") as (session, evidence):
        allowed = session.plan.allowed(session.preparation.hardware, session.schedule.facts)
        if isinstance(recipe := allowed.recipe(wish), str):
            raise InputError(f"The space has no such recipe: {recipe}.")
        for entry in session.study.entries:
            if entry.result.recipe == recipe and entry.result.quality:
                return entry
        progress.phase(f"trying {recipe}")
        timeout_s = session.schedule.budget.trial_timeout_s
        confines = replace(session.bench.confines, timeout_s=timeout_s, log=state.log_of(recipe))
        shortcuts = Shortcuts(known=evidence.shortcuts(recipe, can_cascade=False).known)
        result = run_trial(replace(session.bench, confines=confines), recipe, shortcuts)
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
            session.bench.build(chosen[0].recipe)  # the cache may have dropped it
        except SandboxError as error:
            raise InputError(f"Trial {number} can no longer be built: {error}") from None
        promotion = session.promoter.promote(chosen, original, progress.phase, chosen=True)
        outcome = session.conclude(original, promotion, exhausted=False)
        if dossier.outcome:
            now = outcome.as_json()
            dossier.outcome["champion"] = now["champion"]
            dossier.outcome["gate"] |= now["gate"]
            earlier = [each for each in dossier.outcome["refused"] if each not in now["gate"]]
            dossier.outcome["refused"] = [*now["refused"], *earlier]
            dossier.save(state)
        return outcome


@contextlib.contextmanager
def _resumed(
    dossier: Dossier, state: State, progress: Progress, kind: str
) -> Iterator[tuple[Session, Evidence]]:
    config, budget = dossier.config, budget_for(dossier)
    progress.phase("loading the model and data")
    with begin(config, budget, state, dossier.budget_s) as preparation:
        registry = Registry(store.connect(state), config.name)
        with open_session(preparation, registry, progress, kind, dossier.study) as session:
            preparation.sandbox.close()
            evidence = Evidence(session.schedule.goal, session.plan.original)
            for entry in session.study.entries:
                evidence.add(entry.result)
            try:
                yield session, evidence
            except OutOfTime:
                raise InputError(f"It took over {format_duration(budget.seconds)}.") from None
