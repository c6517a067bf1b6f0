"""One search, from config to registry."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from autotune.agent import memory
from autotune.agent.advisor import Advisor
from autotune.agent.allowed import Allowed
from autotune.agent.planner import Planner
from autotune.agent.proposal import Proposal
from autotune.cluster import connection
from autotune.host.hardware import Hardware
from autotune.host.sandbox import SandboxError
from autotune.measure.profile import TRACE_FILE, Profile
from autotune.search.dossier import Dossier
from autotune.search.outcome import Outcome
from autotune.search.preparation import Preparation, too_short
from autotune.search.progress import Progress
from autotune.search.session import Session, open_session
from autotune.search.trials import Trials
from autotune.tracking import precedents, store
from autotune.tracking.registry import Registry
from autotune.trial import scored
from autotune.workload.bundle import Facts

MAX_SLOTS = 4  # timings take turns, so more builds than this would only wait
BUILD_MEMORY_MB, BUILD_COPIES = 2000, 12  # a build's libraries, and its copies of the weights


def search(preparation: Preparation, progress: Progress) -> Outcome:
    config, budget, state = preparation.config, preparation.budget, preparation.state
    # The services start while the workload is prepared.
    registry = Registry(store.connect(state), config.name)
    registry.champion(preparation.hardware.target)
    preparation.raise_if_failed()
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.ExitStack())
        cluster.enter_context(connection.connect(MAX_SLOTS))
        facts = preparation.bundle().facts
        progress.notice(_describe(facts))
        session = stack.enter_context(open_session(preparation, registry, progress))
        profile = _profile(session)
        dossier = _dossier(session, profile)
        dossier.save(state)
        for sentence in _left_out(session.plan.left_out):
            progress.notice(sentence)
        if finished := len(session.study.entries):
            progress.notice(f"Resuming a study with {finished} finished trials.")

        progress.phase("searching")
        trials = _trials(session, profile)
        ran_dry = trials.work()
        cluster.close()
        progress.running([])
        evidence, postponed = trials.planner.evidence, trials.planner.postponed
        if (original := evidence.original) is None:
            raise too_short(budget)

        promotion = session.promoter.promote(scored(evidence.notable), original, progress.phase)
        outcome = session.conclude(original, promotion, exhausted=ran_dry and not postponed)
        if winner := promotion.decision.winner:
            kind, recipe = memory.kind_of(facts, config.objective), winner.entrant.recipe
            precedents.note(registry.client, session.run.id, kind, facts.weights_mb, recipe)
        dossier.postponed = {str(each): postponed[each] for each in list(postponed)[:10]}
        dossier.outcome = outcome.as_json()
        dossier.save(state)
        return outcome


def _trials(session: Session, profile: Profile | None) -> Trials:
    preparation, study, builder = session.preparation, session.study, session.bench.builder
    hardware, confines, llm = preparation.hardware, preparation.confines, preparation.config.agent
    allowed = session.plan.allowed(hardware, builder.bundle.facts)
    recalled = _recall(session, allowed)
    goal, sample = session.schedule.goal, study.sampler.ranked
    planner = Planner(allowed, goal, builder, sample, profile, recalled, study.interrupted)
    slots = _slots(hardware, allowed.facts)
    shared = replace(
        confines,
        threads=len(hardware.cores) // slots,
        memory_mb=confines.memory_mb / slots,
        timeout_s=preparation.budget.trial_timeout_s,
    )
    advisor = Advisor(llm, allowed, profile) if llm else None
    return Trials(session, planner, advisor, replace(session.bench, confines=shared), slots)


def _recall(session: Session, allowed: Allowed) -> list[Proposal]:
    registry, hardware = session.registry, allowed.hardware
    champion = registry.champion(hardware.target)
    earlier = precedents.find(registry.client, hardware.describe())
    return memory.recall(
        allowed,
        session.schedule.goal.objective,
        champion.provenance.recipe if champion else None,
        [memory.Precedent(*each) for each in earlier],
    )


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
        hardware=preparation.hardware,
        original=plan.original,
        left_out=plan.left_out,
        recovers=plan.ladders.recovery,
        profile=profile.sentences() if profile else [],
    )


def _left_out(reasons: dict[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(reasons.values()):
        yield f"Left out: {', '.join(n for n, why in reasons.items() if why == reason)} ({reason})."


def _slots(hardware: Hardware, facts: Facts) -> int:
    """How many trials run at once. Much of a build uses one core."""
    fit = int(hardware.memory_mb // (BUILD_MEMORY_MB + BUILD_COPIES * facts.weights_mb))
    return 1 if hardware.gpu else max(1, min(MAX_SLOTS, len(hardware.cores), fit))


def _describe(facts: Facts) -> str:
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
    return text
