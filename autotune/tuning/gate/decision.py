"""The whole gate: from the search's results to what should be registered."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from autotune.host.lock import OutOfTime
from autotune.host.sandbox import SandboxError
from autotune.measure.server import Measurement
from autotune.measure.turns import Turns
from autotune.phrases import counted
from autotune.recipe import Recipe
from autotune.trial import Scored
from autotune.tuning.budget import GRACE_S
from autotune.tuning.gate import speed
from autotune.tuning.gate.accuracy import Verdict
from autotune.tuning.gate.examiner import Examiner
from autotune.tuning.gate.procedures import Entrant
from autotune.tuning.gate.schedule import FINAL_PLACES
from autotune.tuning.gate.walk import Walk


@dataclass(frozen=True)
class Incumbent:
    """A champion of the same source and objective."""

    entrant: Entrant
    met_these_terms: bool  # today's metric, floor and limits


@dataclass(frozen=True)
class Approved:
    entrant: Entrant
    package: Path
    verdict: Verdict
    measurement: Measurement
    speedup: float


@dataclass
class Decision:
    original: Measurement
    winner: Approved | None = None
    candidate: Approved | None = None  # better still, but the data is too thin to tell
    champion_stands: bool = False
    champion_speedup: float | None = None
    findings: dict[str, str] = field(default_factory=dict)  # by variant, for the summary
    refused: list[str] = field(default_factory=list)  # those of them that failed a check
    verdicts: dict[Recipe, Verdict] = field(default_factory=dict)
    raced: dict[Recipe, Turns] = field(default_factory=dict)  # the original first


class Gate:
    def __init__(
        self, examiner: Examiner, original: Scored, scratch: Path, say: Callable[[str], None]
    ) -> None:
        self._examiner = examiner
        self._goal = examiner.schedule.goal
        self._original = original
        self._scratch = scratch
        self._say = say
        self._decision = Decision(original.measurement)

    def decide(self, results: Sequence[Scored], champion: Incumbent | None) -> Decision:
        decision = self._decision
        decision.champion_stands = bool(champion and champion.met_these_terms)
        try:
            self._examine(results, champion)
        except OutOfTime:
            decision.findings["gate"] = "the budget ran out before it had finished"
        except SandboxError as error:
            decision.findings["gate"] = f"the final timing failed: {error}"
        return decision

    def approve_original(self) -> Approved:
        """The champion of last resort. It may take the budget's grace, and its check may be cut."""
        bench, entrant = self._examiner.bench, self._examiner.entrant(self._original.recipe)
        path = self._scratch / "original"
        deadline = bench.confines.deadline + GRACE_S / 2
        bench = replace(bench, confines=replace(bench.confines, deadline=deadline))
        with contextlib.suppress(OutOfTime):
            if fault := replace(self._examiner, bench=bench).package(entrant, path, {}):
                raise RuntimeError(f"The original cannot be registered: {fault}.")
        score = self._examiner.schedule.facts.original_score
        verdict = Verdict("passed", "is the original", False, score, score, 1.0)
        return Approved(entrant, path, verdict, self._decision.original, 1.0)

    def _examine(self, results: Sequence[Scored], champion: Incumbent | None) -> None:
        examiner, decision, schedule = self._examiner, self._decision, self._examiner.schedule
        if champion and not champion.met_these_terms:
            decision.champion_stands = examiner.judge(champion.entrant).status == "passed"
        self._say("choosing finalists")
        finalists = examiner.choose_finalists(results, self._original)
        self._say(f"checking {counted(len(finalists), 'finalist')} on the holdout")
        walked = examiner.walk(finalists, self._original)
        for each in finalists:
            if verdict := walked.verdicts.get(examiner.entrant(each.recipe)):
                decision.findings[str(each.recipe)] = verdict.reason
                decision.verdicts[each.recipe] = verdict
                decision.refused += [str(each.recipe)] * (verdict.status == "failed")
            elif not each.quality.exact:
                decision.findings[str(each.recipe)] = "not checked, since a safer variant failed"

        original = examiner.entrant(self._original.recipe)
        standing = champion.entrant if champion and decision.champion_stands else None
        passed, undecided = walked.passed[::-1][:FINAL_PLACES], walked.undecided[-1:]
        if standing:
            passed = [each for each in passed if replace(standing, package=None) != each]
        if not passed and not undecided and (champion is None or champion.met_these_terms):
            return
        if standing and standing.recipe == original.recipe:
            standing = original
        self._say("timing in turns with the original")
        entrants = dict.fromkeys([original, *([standing] if standing else []), *passed, *undecided])
        # On the holdout, since a cascade's speed on the rows that set its rule could flatter it.
        holdout = examiner.bench.builder.bundle.holdout
        within_s = schedule.final_timing_s([self._original, *finalists][-1], walked.pace)
        raced = examiner.race(list(entrants), schedule.final_stint, holdout, within_s)
        if original not in raced:
            raise SandboxError("error", "the original did not load")
        decision.original = raced[original].measurement
        decision.raced = {entrant.recipe: turns for entrant, turns in raced.items()}
        if standing and standing != original:
            if standing in raced and not speed.broken_limit(raced[standing], self._goal):
                decision.champion_speedup = speed.speedup(raced[standing], raced[original])
            else:
                standing, decision.champion_stands = None, False
        self._say("checking the package")
        decision.winner = self._best(passed, walked, raced, raced[standing or original])
        to_beat = raced[decision.winner.entrant if decision.winner else standing or original]
        decision.candidate = self._best(undecided, walked, raced, to_beat)

    def _best(
        self,
        entrants: Sequence[Entrant],
        walked: Walk[Entrant],
        raced: Mapping[Entrant, Turns],
        to_beat: Turns,
    ) -> Approved | None:
        original = raced[self._examiner.entrant(self._original.recipe)]
        loaded = [entrant for entrant in entrants if entrant in raced]
        for entrant in sorted(loaded, key=lambda each: self._goal.cost(raced[each].measurement)):
            turns, verdict = raced[entrant], walked.verdicts[entrant]
            path = self._scratch / entrant.variant
            fault = speed.refusal(turns, original, self._goal)
            if not fault and not speed.is_better(turns, to_beat, self._goal):
                fault = "it does not beat the champion beyond the noise"
            if not (fault := fault or self._package(entrant, path, verdict)):
                return Approved(
                    entrant, path, verdict, turns.measurement, speed.speedup(turns, original)
                )
            self._decision.findings[str(entrant.recipe)] += f"; {fault}"
            self._decision.refused.append(str(entrant.recipe))
        return None

    def _package(self, entrant: Entrant, path: Path, verdict: Verdict) -> str | None:
        try:
            return self._examiner.package(entrant, path, verdict.error_limits)
        except SandboxError as error:
            return f"its package fails: {error}"
