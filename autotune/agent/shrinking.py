"""Which smaller model to try next: cuts, cascades around them, then recovery."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from autotune.agent.proposal import Proposal
from autotune.goal import Goal
from autotune.recipe import Recipe, Round
from autotune.trial import Result, Scored, scored
from autotune.workload.bundle import Facts

# A cascade's first stage may add this much expected loss, in multiples of the allowed loss.
# The first is what planning aims at; the others give the gate's walk a safer and a bolder step.
RISKS = (0.5, 0.1, 1.25)
HEDGED_RISK = 0.05
WORTHWHILE = 0.97
LEAST_SAVING = 0.3  # cost falls at least as this power of the work that is left
NEAR_TIE, RIVAL = 1.15, 1.4  # in cost, to the best whole model
BOLD_FIRST_CUT, FIRST_CUT = 0.6, 0.1
FIRST_MERGING, FIRST_CROP = 0.5, 0.25
COSTLY_DRIFT = 0.1
SAFE_SHARE = 0.95  # of the allowed loss, where the search rows show what the gate will see
# Rounds of recovery, in rows that the original could run in their time.
FIRST_ROUND_ROWS, USELESS_ROUND_ROWS = 15_000, 2500
ROUND_S, LEAST_ROUND_SHARE = range(3, 901), 0.08  # of the time that is left
FRUITLESS_ROUNDS = 3


@dataclass(frozen=True)
class Ladders:
    """The values that the space allows, in rising order."""

    pruning: Sequence[float]
    downsampling: Sequence[float]
    escalation: Sequence[float]
    recovery: bool


class Shrinker:
    def __init__(
        self, ladders: Ladders, goal: Goal, facts: Facts, results: Sequence[Result]
    ) -> None:
        self._ladders = ladders
        self._goal = goal
        self._facts = facts
        self._build_s: dict[object, float] = {}
        for result in results:
            if not result.recipe.is_cut:
                family = _family(result.recipe)
                self._build_s[family] = max(result.build_s, self._build_s.get(family, 0))
        fastest: dict[Recipe, Scored] = {}
        for each in sorted(scored(results), key=self._cost):
            fastest.setdefault(each.recipe.numerics(), each)
        self._variants = [each for each in fastest.values() if not each.recipe.fallback]
        self._whole = [e for e in self._variants if not e.recipe.is_cut and goal.has_hope(e)]
        self._lost = [
            each
            for each in self._variants
            if each.recipe.is_cut
            and not each.recipe.recovery
            and goal.shortfall(each.recipe, each.quality) > 0
        ]
        promises = {each: self._promise(each) for each in self._variants}
        self._ranked = sorted(
            (e for e in promises if promises[e] < math.inf), key=promises.__getitem__
        )

    def cascades(self) -> Iterator[Proposal]:
        """Around the most promising first stage, if that beats every whole model."""
        yield from self._hedges()
        for first in [each for each in self._ranked if each.recipe.is_cut][:1]:
            for second in self._fallbacks(first):
                for risk in RISKS:
                    share = self._escalation(first, risk)
                    cost = self._steady_cost(first) + (share or 0) * self._cost(second)
                    if share and cost < WORTHWHILE * self._cost(second):
                        yield _cascade(first, second, share)

    def cuts(self) -> Iterator[Proposal]:
        """A first guess, then steps from the most promising cut."""
        if not self._whole:
            return
        ladders, carrier = self._ladders, self._carrier()
        unrecovered = [each for each in self._ranked if not each.recipe.recovery]
        best = unrecovered[0].recipe if unrecovered else carrier
        moves = [] if best.is_cut else [(each, "a first cut") for each in self._guesses(carrier)]
        start = carrier.with_cuts_of(best)
        for direction, name in itertools.product((1, -1), ("downsampling", "pruning")):
            value: Any = _step(getattr(ladders, name), getattr(start, name), direction)
            if (direction, name) == (1, "pruning"):
                value = self._halfway_to_a_lost_cut(start) or value
            if value is not None:
                moves.append((replace(start, **{name: value}), f"another {name} for {start}"))
        known = {_cuts(e.recipe) for e in self._variants if _family(e.recipe) == _family(carrier)}
        for recipe, reason in moves:
            if _cuts(recipe) not in known and not self.rules_out(recipe, cascading=True):
                yield Proposal(recipe, reason)

    def transplants(self) -> Iterator[Proposal]:
        """The best cut, once in each rival way of running: runtimes gain unequally from it."""
        cut = [each.recipe for each in self._ranked if each.recipe.is_cut]
        known = {_family(each.recipe) for each in self._variants if each.recipe.is_cut}
        for rival in [each.recipe for each in self._within(RIVAL) if cut]:
            if _family(rival) not in known:
                known.add(_family(rival))
                yield Proposal(rival.with_cuts_of(cut[0]), f"the cut of {cut[0]}, run another way")

    def recoveries(self, seconds_left: float, tried: Collection[Recipe]) -> Iterator[Proposal]:
        """Deeper while that pays, then the best cut as it is, then longer on what fell short."""
        if not self._ladders.recovery or not self._whole:
            return
        best = self._ranked[0]
        later = [
            each
            for each in self._variants
            if each.recipe.recovery_s > best.recipe.recovery_s
            and each.recipe.pruning >= best.recipe.pruning
        ]
        if len(later) >= FRUITLESS_ROUNDS:
            return
        start = best.recipe if best.recipe.is_cut else self._carrier()
        deeper = _step(self._ladders.pruning, start.pruning, 1)
        targets = [(start, deeper)] if deeper else []
        if start.is_cut or self._costly_bits(start):
            # A lower resolution wants adapting to before anything else.
            adapt = start.downsampling and not start.recovery
            targets.insert(0 if adapt else len(targets), (start, start.pruning))
        if later:
            nearest = min(later, key=lambda each: (each.quality.regret(), each.quality.drift))
            targets.append((nearest.recipe, nearest.recipe.pruning))
        # What follows a round, and a cascade or two around it, must fit as well.
        spare_s = seconds_left - 2 * self._building_s(start) - 0.02 * seconds_left
        attempts = {(each.recovery[:-1], each.pruning) for each in tried if each.recovery}
        for parent, ratio in targets:
            wanted_s = max(FIRST_ROUND_ROWS * self._facts.row_s, 2 * parent.recovery_s)
            wanted_s = max(wanted_s, LEAST_ROUND_SHARE * seconds_left, ROUND_S[0])
            seconds = int(min(wanted_s, ROUND_S[-1], spare_s))
            useful = seconds >= max(ROUND_S[0], USELESS_ROUND_ROWS * self._facts.row_s)
            if useful and (parent.recovery, ratio) not in attempts:
                rounds = (*parent.recovery, Round(ratio, seconds, self._costly_bits(parent)))
                recipe = replace(parent, pruning=ratio, recovery=rounds)
                yield Proposal(recipe, f"recovers from {parent}")

    def rules_out(self, recipe: Recipe, cascading: bool = False) -> bool:
        """Whether it cuts as deep as a cut that lost too much."""
        return any(
            recipe.pruning >= each.recipe.pruning
            and recipe.downsampling >= each.recipe.downsampling
            and (_family(recipe) == _family(each.recipe) or self._cut_is_to_blame(each))
            for each in self._lost
            if not (cascading and each in self._ranked)
        )

    def _hedges(self) -> Iterator[Proposal]:
        """Should the best whole model's arithmetic fail the gate, most of its speed is kept."""
        limit = HEDGED_RISK * self._goal.allowed_loss
        for first in self._whole[:1]:
            precise = [
                each
                for each in self._whole
                if each.recipe.runtime == first.recipe.runtime and each.quality.regret() <= limit
            ]
            share = self._escalation(first, HEDGED_RISK)
            if share and precise and first.quality.regret() > RISKS[1] * self._goal.allowed_loss:
                yield _cascade(first, precise[0], share)

    def _guesses(self, carrier: Recipe) -> list[Recipe]:
        """A classifier of texts or tables has weights to spare, and one of images has pixels."""
        ladders, facts = self._ladders, self._facts
        bold = facts.scoring.task == "classes" and facts.mostly_linear
        pruning = BOLD_FIRST_CUT if bold and not facts.can_downsample else FIRST_CUT
        downsampling = FIRST_MERGING if bold else FIRST_CROP
        return [
            replace(carrier, downsampling=_nearest(ladders.downsampling, downsampling)),
            replace(carrier, pruning=_nearest(ladders.pruning, pruning)),
        ]

    def _halfway_to_a_lost_cut(self, start: Recipe) -> float | None:
        deeper = [
            replace(start, pruning=each) for each in self._ladders.pruning if each > start.pruning
        ]
        lost = [each.pruning for each in deeper if self.rules_out(each, cascading=True)]
        between = [each.pruning for each in deeper if lost and each.pruning < lost[0]]
        return _nearest(between, (start.pruning + lost[0]) / 2) if between else None

    def _costly_bits(self, recipe: Recipe) -> int | None:
        """Of a quantization that costs accuracy, and whose rounding training can copy."""
        smoothed = recipe.quantization == "smoothed" or (
            recipe.quantization == "static" and self._facts.mostly_linear
        )
        drifts = [e.quality.drift for e in self._whole if _family(e.recipe) == _family(recipe)]
        if smoothed or recipe.quantization == "none" or min(drifts, default=0) < COSTLY_DRIFT:
            return None
        return 4 if recipe.quantization == "int4" else 8

    def _cut_is_to_blame(self, result: Scored) -> bool:
        """And not its arithmetic, which may have left it little room."""
        whole = [e for e in self._whole if _family(e.recipe) == _family(result.recipe)]
        return all(result.quality.drift > 2 * each.quality.drift for each in whole)

    @property
    def _cascading(self) -> bool:
        return any(self._ladders.escalation)

    def _cost(self, result: Scored) -> float:
        return self._goal.cost(result.measurement)

    def _within(self, factor: float) -> list[Scored]:
        return [e for e in self._whole if self._cost(e) <= factor * self._cost(self._whole[0])]

    def _carrier(self) -> Recipe:
        """The whole model that cuts are tried on: one of the best."""
        if self._ranked and self._ranked[0].recipe.is_cut:
            return self._ranked[0].recipe.uncut()
        if self._goal.objective == "memory":  # which is measured without noise
            return self._whole[0].recipe
        if self._cascading:
            return min((each.recipe for each in self._within(NEAR_TIE)), key=self._building_s)
        return min(self._within(NEAR_TIE), key=lambda each: each.quality.drift).recipe  # most room

    def _building_s(self, recipe: Recipe) -> float:
        return self._build_s.get(_family(recipe), 0)

    def _fallbacks(self, first: Scored) -> list[Scored]:
        """The fastest whole model, and a safer one if that one uses up much of the allowance."""
        whole = [each for each in self._whole if each.recipe.runtime == first.recipe.runtime]
        safe = [e for e in whole if e.quality.regret() <= RISKS[0] * self._goal.allowed_loss]
        return list(dict.fromkeys([*whole[:1], *safe[:1]]))

    def _escalation(self, first: Scored, risk: float) -> float | None:
        """The least share that is safe enough."""
        limit = risk * self._goal.allowed_loss
        shares = (0.0, *self._ladders.escalation)
        return next((share for share in shares if first.quality.regret(share) <= limit), None)

    def _steady_cost(self, result: Scored) -> float:
        """Short timings are noisier than a step of a ladder, but a deeper cut is no slower."""
        recipe = result.recipe
        return min(
            self._cost(each) * (_work_left(recipe) / _work_left(each.recipe)) ** LEAST_SAVING
            for each in self._variants
            if each is result
            or (
                each.recipe.is_cut
                and each.recipe.uncut().numerics() == recipe.uncut().numerics()
                and each.recipe.pruning <= recipe.pruning
                and each.recipe.downsampling <= recipe.downsampling
            )
        )

    def _promise(self, result: Scored) -> float:
        """What it would cost once it is safe enough, in a cascade if need be."""
        if not result.recipe.is_cut or not result.quality.regrets:
            safe = self._facts.labelled or not result.recipe.is_cut
            safe |= 1 - result.quality.kept <= SAFE_SHARE * self._goal.allowed_loss
            return self._steady_cost(result) if safe and self._goal.has_hope(result) else math.inf
        share, fallbacks = self._escalation(result, RISKS[0]), self._fallbacks(result)
        if share is None or (share and not fallbacks):
            return math.inf
        return self._steady_cost(result) + (share * self._cost(fallbacks[0]) if share else 0)


def _cascade(first: Scored, second: Scored, share: float) -> Proposal:
    fallback = replace(second.recipe.numerics(), batch_size=1)
    recipe = replace(first.recipe, escalation=share, fallback=fallback)
    return Proposal(recipe, f"passes on the unsure rows of {first.recipe}")


def _family(recipe: Recipe) -> tuple[str, str]:
    return recipe.runtime, recipe.quantization


def _work_left(recipe: Recipe) -> float:
    return (1 - recipe.pruning) * (1 - recipe.downsampling)


def _cuts(recipe: Recipe) -> Recipe:
    return Recipe().with_cuts_of(recipe)


def _nearest(ladder: Sequence[float], wanted: float) -> float:
    return min(filter(None, ladder), key=lambda value: abs(value - wanted), default=0.0)


def _step(ladder: Sequence[float], value: float, direction: int) -> float | None:
    return next((each for each in ladder[::direction] if (each - value) * direction > 0), None)
