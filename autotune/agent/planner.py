"""Decides what to try next: likely winners, their neighbours, smaller models, then the sampler."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache

from autotune.agent import memory
from autotune.agent.allowed import Allowed
from autotune.agent.costs import Costs
from autotune.agent.evidence import Evidence
from autotune.agent.exclusions import Exclusions
from autotune.agent.opening import Opening
from autotune.agent.proposal import Proposal
from autotune.agent.refining import Refiner
from autotune.agent.shrinking import Shrinker
from autotune.backends import adapt
from autotune.backends.builder import Builder
from autotune.goal import Goal
from autotune.measure.profile import POSTPROCESSING, PREPROCESSING, Profile
from autotune.recipe import Recipe
from autotune.trial import Result, Scored

_TUNABLE = ("precision", "streams", "batch_size", "launch", "threads", "fusion")
LEADERS_TUNED = 3
# TPE is too slow to ask for each trial of many workers, so they share its answer.
RUNNING_A_DRAW = 8
GPU_GAIN = 10  # in training, over the CPU; a low guess
WITHIN_REACH = 1.6  # of the best; tuning seldom makes up more
LEAST_MODEL_SHARE = 0.1  # of the leader's time; with less, no cut gains what the gate asks for


class Planner:
    def __init__(
        self,
        allowed: Allowed,
        goal: Goal,
        builder: Builder,
        sample: Callable[[Sequence[Result]], Iterable[Recipe]],
        profile: Profile | None = None,
        recalled: Sequence[Proposal] = (),
        interrupted: Sequence[Recipe] = (),
    ) -> None:
        """`sample` ranks the space's recipes after some results. `recalled` ones go first."""
        self.evidence = Evidence(goal, allowed.original)
        self.advice: list[Proposal] = []  # tried once nothing likelier is left
        self.postponed: dict[Recipe, float] = {}  # for want of this many seconds
        self._allowed = allowed
        self._goal = goal
        self._builder = builder
        self._sample = sample
        self._exclusions = Exclusions(goal, builder)
        self._costs = Costs(builder)
        self._refiner = Refiner(allowed.ladders, goal, builder)
        self._next_values = cache(self._find_next_values)  # which reads the whole space
        self._long_shots: set[Recipe] = set()
        self._dismissed: set[Recipe] = set()  # from the sampler's choice
        self._ranking: Iterator[Recipe] = iter(())
        self._draws = math.inf  # from that ranking
        self._recalled = [Proposal(each, "interrupted earlier") for each in interrupted]
        self._redone = memory.slow_to_redo(recalled)
        self._recalled += [each for each in recalled if each not in self._redone]
        self._champions_carrier = next(
            (e.recipe.uncut() for e in recalled if e.recipe.is_cut), None
        )
        opening = Opening(allowed, goal.objective, profile)
        self._opening, self._outsiders = list(opening.likely()), list(opening.outsiders())
        borrows_gpu = builder.hardware.trainer and not builder.hardware.gpu
        self._training_row_s = allowed.facts.row_s / (GPU_GAIN if borrows_gpu else 1)
        one_row = profile and goal.objective == "latency" and allowed.request_rows == 1
        around = (PREPROCESSING, POSTPROCESSING) if one_row else ()
        self._around_ms = sum(profile.stages_ms[each] for each in around) if profile else 0

    def observe(self, result: Result) -> None:
        self.postponed.pop(result.recipe, None)
        if result.recipe.recovery_s:  # a resumed search is past that start
            self._redone = []
        for learner in (self.evidence, self._exclusions, self._costs):
            learner.add(result)

    def propose(
        self,
        running: Collection[Recipe],
        seconds_left: float,
        beside: Collection[Recipe] | None = None,
    ) -> Proposal | None:
        """None when nothing is left, or when what is worth trying waits on a running trial.

        On a cluster, `beside` holds those that run on the machine that would get this one.
        """
        on_cluster, beside = beside is not None, running if beside is None else beside
        builder, evidence, original = self._builder, self.evidence, self._allowed.original
        if original not in evidence.tried and original not in running:
            return Proposal(original, "the original")
        if any(map(builder.recovery_left_s, beside)):  # it has every core
            return None
        being_built = {folder for recipe in running for folder in builder.unbuilt(recipe)}

        def ready(recipe: Recipe) -> bool:
            if being_built and not being_built.isdisjoint(builder.folders(recipe)):
                return False
            if recipe in evidence.tried or recipe in running or self._exclusions.rule_out(recipe):
                return False
            if (needed_s := self._costs.seconds(recipe)) > seconds_left:
                self.postponed[recipe] = needed_s
                return False
            return True

        leaders, results = evidence.leaders(), evidence.notable
        shrinker = Shrinker(self._allowed.ladders, self._goal, self._allowed.facts, results)
        if shrinker.standings.heir_leads:
            self._redone = []
        cuts_pay = self._cuts_could_pay(leaders)
        # Timings pause builds, so on one machine long shots wait until nothing likelier is running.
        idle = on_cluster or self._long_shots.issuperset(running)
        attempted = [*running, *(each.recipe for each in results)]
        recoveries = shrinker.recoveries(seconds_left, attempted, self._training_row_s, self._costs)
        opening = {original, *(each.recipe for each in self._opening)}
        # Or an idle node would recover a cut that nothing is known about.
        opened = not on_cluster or opening.isdisjoint(running)
        stages = (
            self._likely(shrinker if cuts_pay else None, leaders, running, beside, seconds_left),
            self._unlikely(leaders) if idle else (),
            recoveries if cuts_pay and opened else (),
            # Last, so that they take no time from what usually gains more.
            self._refiner.switches(leaders) if idle else (),
            self._sampled(shrinker, leaders, len(running)) if idle else (),
        )
        for stage, proposals in enumerate(stages):
            for proposal in (each for each in proposals if ready(each.recipe)):
                recovery_s = builder.recovery_left_s(proposal.recipe)
                if stage and not recovery_s:
                    self._long_shots.add(proposal.recipe)
                return None if recovery_s and beside else proposal
        return None

    def _cuts_could_pay(self, leaders: Sequence[Scored]) -> bool:
        """Not where the functions around the model take nearly all of the leader's time."""
        ms = leaders[0].measurement.timing.ms_per_row if leaders else 0
        return not leaders or self._around_ms < (1 - LEAST_MODEL_SHARE) * ms

    def _likely(
        self,
        shrinker: Shrinker | None,
        leaders: Sequence[Scored],
        running: Collection[Recipe],
        beside: Collection[Recipe],
        seconds_left: float,
    ) -> Iterator[Proposal]:
        results, opening = self.evidence.notable, [each.recipe for each in self._opening]
        yield from self._recalled
        # The last champion's cut goes first and alone, since others' timings would keep pausing it.
        carrier = self._champions_carrier
        if any(e.recipe in beside and e.recipe.uncut() == carrier for e in self._recalled):
            return
        if any(each.recipe == carrier for each in leaders):
            if self._redone and beside:
                return
            yield from self._redo(seconds_left)
            yield from shrinker.cascades() if shrinker else ()
        yield from self._opening_within(seconds_left)
        yield from self._smaller_batches(results)
        in_parts = list(self._refiner.in_parts(filter(self._exclusions.cannot_be_built, opening)))
        yield from in_parts
        # A cut is judged against the best whole model, which must be known first.
        whole = [each.recipe for each in self._recalled if not each.recipe.is_cut]
        if not set(running).isdisjoint([*opening, *whole, *(each.recipe for each in in_parts)]):
            return
        if self._redone and not beside:
            yield from self._redo(seconds_left)
        yield from self._refiner.repairs(results)
        yield from shrinker.cascades() if shrinker else ()
        yield from self._neighbours([each for each in leaders[:1] if not each.recipe.is_cut])
        if shrinker and not self._redone:
            yield from shrinker.transplants()
            yield from shrinker.cuts()

    def _redo(self, seconds_left: float) -> list[Proposal]:
        """The round's length is fixed once, as it starts."""
        self._recalled += memory.within_time(self._redone, seconds_left)
        self._redone = []
        return self._recalled

    def _opening_within(self, seconds_left: float) -> list[Proposal]:
        """With too little time for all of it, the quicker of the two likeliest goes first."""
        needed_s = {each: self._costs.seconds(each.recipe) for each in self._opening}
        if sum(needed_s.values()) < seconds_left:
            return self._opening
        return [*sorted(self._opening[:2], key=needed_s.__getitem__), *self._opening[2:]]

    def _smaller_batches(self, results: Sequence[Result]) -> Iterator[Proposal]:
        for result in results:
            if result.failure and result.failure.kind == "memory":
                for recipe in self._next_values(result.recipe, "batch_size"):
                    yield Proposal(recipe, f"{result.recipe} ran out of memory")

    def _unlikely(self, leaders: Sequence[Scored]) -> Iterator[Proposal]:
        yield from self._neighbours(leaders)
        yield from self.advice
        yield from self._outsiders

    def _sampled(
        self, shrinker: Shrinker, leaders: Sequence[Scored], running: int
    ) -> Iterator[Proposal]:
        """Within what is still plausible."""
        evidence = self.evidence
        self._draws += 1
        if self._draws > running // RUNNING_A_DRAW:
            self._ranking, self._draws = iter(self._sample(evidence.notable)), 0
        for recipe in self._ranking:
            if recipe in self._dismissed:
                continue
            if (
                recipe in evidence.tried
                or shrinker.standings.rules_out(recipe)
                or any(evidence.is_out_of_reach(recipe, each) for each in leaders[:1])
            ):
                self._dismissed.add(recipe)
            else:
                yield Proposal(recipe, "chosen by the sampler")

    def _neighbours(self, leaders: Sequence[Scored]) -> Iterator[Proposal]:
        """One step in one setting that needs no long build."""
        costs = [self._goal.cost(leader.measurement) for leader in leaders]
        near = [
            e.recipe
            for e, cost in zip(leaders, costs, strict=True)
            if cost <= WITHIN_REACH * costs[0]
        ]
        # What suits a whole model is passed on to its cuts, so only the best cut is tuned again.
        tuned = [each for at, each in enumerate(near) if not at or not each.is_cut]
        for leader, name in itertools.product(tuned[:LEADERS_TUNED], _TUNABLE):
            for whole in self._next_values(leader.uncut(), name):
                recipe = whole.with_cuts_of(leader)
                if recipe.numerics() == leader.first_stage().numerics():  # or it needs a new rule
                    recipe = recipe.with_rule_of(leader)
                yield Proposal(recipe, f"another {name} for {leader}")

    def _find_next_values(self, refined: Recipe, name: str) -> list[Recipe]:
        recipe, builder = refined.with_refinements_of(Recipe()), self._builder

        def in_line(other: Recipe) -> bool:
            changed = {key for key, value in vars(other).items() if value != vars(recipe)[key]}
            # Streams cannot outnumber threads or batches, so they may follow those.
            follows = name == "threads" or None in (other.streams, recipe.streams)
            return changed <= {name, "streams" if follows else name}

        line = list(filter(in_line, self._allowed.whole))
        values = sorted({getattr(other, name) for other in line} - {None})
        if getattr(recipe, name) not in values:
            return []
        at = values.index(getattr(recipe, name))
        beside = values[max(at - 1, 0) : at] + values[at + 1 : at + 2]
        found = [e.with_refinements_of(refined) for e in line if getattr(e, name) in beside]
        return [e for e in found if adapt(e, builder.hardware, builder.bundle.facts) == e]
