"""One search, from config to registry."""

import contextlib
import time
from concurrent.futures import Future, ThreadPoolExecutor

from autotune.agent import memory
from autotune.agent.advisor import Advisor
from autotune.agent.allowed import Allowed
from autotune.agent.planner import Planner
from autotune.agent.proposal import Proposal
from autotune.errors import InputError, summarise
from autotune.host.sandbox import SandboxError
from autotune.measure.profile import TRACE_FILE, Profile
from autotune.tracking import precedents
from autotune.tracking.registry import Provenance, Registry
from autotune.trial import scored
from autotune.tuning.dossier import Dossier
from autotune.tuning.outcome import Outcome
from autotune.tuning.preparation import Preparation, too_short
from autotune.tuning.progress import Aside, Progress
from autotune.tuning.promotion import Mandate
from autotune.tuning.session import Session, open_registry, open_session
from autotune.tuning.space import tell_left_out
from autotune.tuning.trials import Trials
from autotune.workload.bundle import Facts


def search(preparation: Preparation, progress: Progress, mandate: Mandate = "search") -> Outcome:
    """On a mixed cluster, the other kinds of hardware are searched beside the config's target."""
    with contextlib.ExitStack() as stack:
        # The services start while the workload is prepared.
        registry = open_registry(preparation)
        own, *others = stack.enter_context(preparation.fleets(progress.notice))
        registry.champion(own.hardware.target)
        preparation.raise_if_failed()
        workers = stack.enter_context(contextlib.ExitStack())
        workers.enter_context(own.for_trials())
        progress.notice(describe(preparation.bundle().facts))
        session = stack.enter_context(
            open_session(preparation, own, registry, progress, bool(others))
        )
        profile = _profile(session)

        def search_aside(at: int) -> Outcome:
            fleet, kind = others[at], others[at].hardware.kind
            theirs, quiet = Registry(registry.client, registry.name, kind), Aside(progress, kind)
            with open_session(preparation, fleet, theirs, quiet, mixed=True) as aside:
                return _search(aside, profile, contextlib.ExitStack(), mandate)

        threads = stack.enter_context(ThreadPoolExecutor(len(others) or 1))
        stack.callback(own.stop.set)  # or a failure here would wait for those threads
        aside = {
            each.hardware.kind: threads.submit(search_aside, at) for at, each in enumerate(others)
        }
        outcome = _search(session, profile, workers, mandate)
        outcome.others.update({kind: _ending(future) for kind, future in aside.items()})
        return outcome


def _search(
    session: Session, profile: Profile | None, workers: contextlib.ExitStack, mandate: Mandate
) -> Outcome:
    preparation, progress, facts = session.preparation, session.progress, session.schedule.facts
    dossier = _dossier(session, profile)
    dossier.save(preparation.state)
    for sentence in tell_left_out(session.plan.left_out):
        progress.notice(sentence)
    if finished := len(session.study.entries):
        progress.notice(f"Resuming a study with {finished} finished trials.")

    trials = _trials(session, profile)
    progress.phase("searching")
    ran_dry = trials.work()
    workers.close()
    progress.running([])
    evidence, postponed = trials.planner.evidence, trials.planner.postponed
    if (original := evidence.original) is None:
        raise too_short(preparation.budget)

    outcome = session.conclude(
        scored(evidence.notable), original, mandate, ran_dry and not postponed
    )
    if winner := outcome.promotion.decision.winner:
        kind, recipe = memory.kind_of(facts, preparation.config.objective), winner.entrant.recipe
        precedents.note(
            session.promoter.registry.client, session.run.id, kind, facts.weights_mb, recipe
        )
    dossier.postponed = {str(each): postponed[each] for each in list(postponed)[:10]}
    dossier.outcome = outcome.as_json()
    dossier.save(preparation.state)
    return outcome


def _ending(search: Future[Outcome]) -> Outcome | str:
    if (error := search.exception()) is None:
        return search.result()
    return str(error) if isinstance(error, InputError) else summarise(error)


def _trials(session: Session, profile: Profile | None) -> Trials:
    study, builder, llm = session.study, session.bench.builder, session.preparation.config.agent
    allowed = session.plan.allowed(builder.hardware, builder.bundle.facts)
    recalled = _recall(session, allowed)
    goal, sample = session.schedule.goal, study.sampler.ranked
    planner = Planner(allowed, goal, builder, sample, profile, recalled, study.interrupted)
    return Trials(session, planner, Advisor(llm, allowed, profile) if llm else None)


def _recall(session: Session, allowed: Allowed) -> list[Proposal]:
    registry, hardware = session.promoter.registry, allowed.hardware
    champion = registry.champion(hardware.target)
    earlier = precedents.find(registry.client, hardware.describe())
    return memory.recall(
        allowed,
        session.schedule.goal.objective,
        champion.provenance.recipe if champion else None,
        [memory.Precedent(*each) for each in earlier],
        _legacy(session, champion.provenance) if champion else None,
    )


def _legacy(session: Session, champion: Provenance) -> str | None:
    """A resumed study has the champion's own weights, and the same model has its survey."""
    builder, recipe = session.bench.builder, champion.recipe
    resumed = any(each.result.recipe == recipe for each in session.study.entries)
    surveyed = champion.source == builder.bundle.facts.source and not recipe.recovery
    if resumed or surveyed or not recipe.is_cut:
        return None
    folder = builder.inheritance(recipe, champion.source)
    return folder.name if folder else None


def _profile(session: Session) -> Profile | None:
    preparation = session.preparation
    trace = preparation.state.logs / f"{preparation.config.name}-{TRACE_FILE}"
    try:
        profile = preparation.profile(trace)
    except SandboxError as error:  # the search can do without it
        session.progress.notice(f"The original could not be profiled: {error}")
        return None
    session.progress.notice(" ".join(profile.sentences()))
    session.run.log_profile(profile.as_json(), trace)
    return profile


def _dossier(session: Session, profile: Profile | None) -> Dossier:
    preparation, plan = session.preparation, session.plan
    return Dossier(
        preparation.config,
        preparation.budget.seconds,
        started_at=time.time() - (time.monotonic() - preparation.budget.started),
        study=session.study.name,
        facts=session.schedule.facts,
        hardware=session.fleet.hardware,
        original=plan.original,
        left_out=plan.left_out,
        recovers=plan.ladders.recovery,
        run_id=session.run.id,
        kind=session.promoter.registry.suffix[1:] or None,
        profile=profile.sentences() if profile else [],
    )


def describe(facts: Facts) -> str:
    rows, metric = facts.rows["holdout"], facts.scoring.metric_name
    if facts.labelled or facts.scoring.task == "language":
        score = facts.scoring.shown(facts.original_score)
        text = f"The original's {metric} is {score:.4f} on {rows:,} holdout rows."
    else:
        text = f"No labels in use: variants are judged by {metric} on {rows:,} holdout rows."
    if facts.scoring.metric == "relative_error":
        text += " For class scores set `metric: agreement`, for embeddings `metric: cosine`."
    if rows < facts.holdout_available:
        text += f" A longer budget would use up to {facts.holdout_available:,}."
    return " ".join([*facts.sampled, text])
