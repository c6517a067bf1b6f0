"""Which smaller model to try next: cuts, cascades around them, then recovery."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from autotune.agent.allowed import Ladders
from autotune.agent.costs import Costs
from autotune.agent.proposal import Proposal
from autotune.agent.standings import PLANNED_RISK, Standings, family
from autotune.goal import Goal
from autotune.recipe import Recipe, Round
from autotune.trial import Result, Scored
from autotune.workload.bundle import Facts

# Beside the planned risk, the gate's walk needs safer and bolder steps.
SAFE_RISK = 0.1
RISKS = (PLANNED_RISK, SAFE_RISK, 1.25, 0.25)
HEDGED_RISK = 0.05
NOTABLE_SHIFT = 1  # in confidence, in the same multiples; harder rows show a larger one
WORTHWHILE = 0.97
NEAR_TIE, RIVAL = 1.15, 1.4  # in cost, to the best whole model
BOLD_FIRST_CUT, FIRST_CUT = 0.6, 0.1
FIRST_MERGING, FIRST_CROP = 0.5, 0.25
COSTLY_DRIFT = 0.1
# Rounds of recovery, in rows that the original could run in their time.
FIRST_ROUND_ROWS, HEIRS_ROUND_ROWS, USELESS_ROUND_ROWS = 15_000, 5000, 2500
ROUND_S, LEAST_ROUND_SHARE = range(3, 901), 0.08  # of the time that is left
ROWS_AN_IMAGE = 12  # in the same unit; with more, a model learns the images by heart
FRUITLESS_ROUNDS = 3
PLANNED_SHARE = 0.98  # of the time that is left


class Shrinker:
    def __init__(
        self, ladders: Ladders, goal: Goal, facts: Facts, results: Sequence[Result]
    ) -> None:
        self._ladders = ladders
        self._goal = goal
        self._facts = facts
        self.standings = Standings(goal, ladders.escalation, facts.labelled, results)

    def cascades(self) -> Iterator[Proposal]:
        """Around the most promising first stage for each risk, if that beats the whole model."""
        yield from self._hedges()
        standings = self.standings
        for risk in RISKS:
            for first in standings.cuts(risk)[:1]:
                share, second = standings.escalation(first, risk), standings.fallback(first, risk)
                if not share and self._is_off_scale(first):
                    recipe = replace(first.recipe, tempered=True)
                    yield Proposal(recipe, f"restores the confidence of {first.recipe}")
                worth_it = WORTHWHILE * standings.cost(second) if second else 0
                if share and second and standings.promise(first, risk) < worth_it:
                    yield _cascade(first, second, share)

    def cuts(self) -> Iterator[Proposal]:
        """A first guess, then steps from the most promising cut."""
        standings = self.standings
        if not standings.whole or standings.heir_leads:
            return
        ladders, carrier = self._ladders, self._carrier()
        unrecovered = [each for each in self.standings.ranked if not each.recipe.recovery]
        best = unrecovered[0].recipe if unrecovered else carrier
        moves = [] if best.is_cut else [(each, "a first cut") for each in self._guesses(carrier)]
        start = carrier.with_cuts_of(best)
        for direction, name in itertools.product((1, -1), ("downsampling", "pruning")):
            value: Any = _step(getattr(ladders, name), getattr(start, name), direction)
            if (direction, name) == (1, "pruning"):
                value = self._halfway_to_a_lost_cut(start) or value
            if value is not None:
                moves.append((replace(start, **{name: value}), f"another {name} for {start}"))
        # The search rows may be easier than the holdout's, so the walk needs a safe cut too.
        safe = [each.recipe for each in standings.cuts(SAFE_RISK) if not each.recipe.recovery]
        for cut, name in itertools.product(safe[:1], ("downsampling", "pruning")):
            value = _step(getattr(ladders, name), getattr(cut, name), -1)
            if value:
                moves.append((replace(cut, **{name: value}), f"a gentler cut than {cut}"))
        known = {_cuts(e.recipe) for e in standings.variants if family(e.recipe) == family(carrier)}
        for recipe, reason in moves:
            if _cuts(recipe) not in known and not self.standings.rules_out(recipe, cascading=True):
                yield Proposal(recipe, reason)

    def transplants(self) -> Iterator[Proposal]:
        """The best cut, once in each rival way of running: runtimes gain unequally from it."""
        cut = [each.recipe for each in self.standings.cuts(PLANNED_RISK)]
        known = {family(each.recipe) for each in self.standings.variants if each.recipe.is_cut}
        for rival in [each.recipe for each in self.standings.within(RIVAL) if cut]:
            if family(rival) not in known:
                known.add(family(rival))
                yield Proposal(rival.with_cuts_of(cut[0]), f"the cut of {cut[0]}, run another way")

    def recoveries(
        self, seconds_left: float, tried: Collection[Recipe], row_s: float, costs: Costs
    ) -> Iterator[Proposal]:
        """Deeper while that pays, then the best cut as it is, then longer on what fell short."""
        if not self._ladders.recovery or not self.standings.whole:
            return
        best = self.standings.ranked[0]
        later = [
            each
            for each in self.standings.variants
            if each.recipe.recovery_s > best.recipe.recovery_s
            and each.recipe.pruning >= best.recipe.pruning
        ]
        if len({each.recipe.recovery for each in later}) >= FRUITLESS_ROUNDS:
            return
        start = best.recipe if best.recipe.is_cut else self._carrier()
        deeper = _step(self._ladders.pruning, start.pruning, 1)
        targets = [(start, deeper)] if deeper else []
        if start.is_cut or self._costly_bits(start):
            # A lower resolution, or another version's weights, want adapting to first.
            adapt = (start.downsampling or start.inherited) and not start.recovery_s
            targets.insert(0 if adapt else len(targets), (start, start.pruning))
        if later:
            nearest = min(later, key=lambda each: (each.quality.regret(), each.quality.drift))
            targets.append((nearest.recipe, nearest.recipe.pruning))
        attempts = {(each.recovery[:-1], each.pruning) for each in tried if each.recovery}
        most_rows = ROWS_AN_IMAGE * self._facts.rows["training"]
        most_s = most_rows * row_s if self._facts.can_downsample else math.inf
        for parent, ratio in targets:
            adapts_heir = parent.inherited and not parent.recovery_s and ratio == parent.pruning
            rows = HEIRS_ROUND_ROWS if adapts_heir else FIRST_ROUND_ROWS
            wanted_s = max(rows * row_s, 2 * parent.recovery_s)
            wanted_s = max(wanted_s, LEAST_ROUND_SHARE * seconds_left, ROUND_S[0])
            around_s = costs.around_training_s(self._after_a_round(parent, ratio, ROUND_S[0]))
            spare_s = PLANNED_SHARE * seconds_left - around_s
            seconds = int(min(wanted_s, most_s - parent.recovery_s, ROUND_S[-1], spare_s))
            useful = seconds >= max(ROUND_S[0], USELESS_ROUND_ROWS * row_s)
            if useful and (parent.recovery, ratio) not in attempts:
                yield Proposal(
                    self._after_a_round(parent, ratio, seconds), f"recovers from {parent}"
                )

    def _after_a_round(self, parent: Recipe, ratio: float, seconds: int) -> Recipe:
        rounds = (*parent.recovery, Round(ratio, seconds, self._costly_bits(parent)))
        return replace(parent, pruning=ratio, recovery=rounds)

    def _hedges(self) -> Iterator[Proposal]:
        """Should the best whole model's arithmetic fail the gate, most of its speed is kept."""
        for first in self.standings.whole[:1]:
            precise = self.standings.beside(first, HEDGED_RISK)
            share = self.standings.escalation(first, HEDGED_RISK)
            if share and precise and first.quality.regret() > SAFE_RISK * self._goal.allowed_loss:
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
        lost = [each.pruning for each in deeper if self.standings.rules_out(each, cascading=True)]
        between = [each.pruning for each in deeper if lost and each.pruning < lost[0]]
        return _nearest(between, (start.pruning + lost[0]) / 2) if between else None

    def _costly_bits(self, recipe: Recipe) -> int | None:
        """Of a quantization that costs accuracy, and whose rounding training can copy."""
        smoothed = recipe.quantization == "smoothed" or (
            recipe.quantization == "static" and self._facts.mostly_linear
        )
        drifts = [
            e.quality.drift for e in self.standings.whole if family(e.recipe) == family(recipe)
        ]
        if smoothed or recipe.quantization == "none" or min(drifts, default=0) < COSTLY_DRIFT:
            return None
        return 4 if recipe.quantization == "int4" else 8

    def _carrier(self) -> Recipe:
        """The whole model that cuts are tried on: one of the best."""
        standings = self.standings
        if standings.ranked and standings.ranked[0].recipe.is_cut:
            return standings.ranked[0].recipe.uncut()
        if self._goal.objective == "memory":  # which is measured without noise
            return standings.whole[0].recipe
        tied = standings.within(NEAR_TIE)
        if any(self._ladders.escalation):
            return min((each.recipe for each in tied), key=standings.building_s)
        return min(tied, key=lambda each: each.quality.drift).recipe  # it leaves the most room

    def _is_off_scale(self, result: Scored) -> bool:
        shifted = abs(result.quality.confidence_shift) > NOTABLE_SHIFT * self._goal.allowed_loss
        return shifted and self._facts.can_cascade


def _cascade(first: Scored, second: Scored, share: float) -> Proposal:
    fallback = replace(second.recipe.numerics(), batch_size=1)
    recipe = replace(first.recipe, escalation=share, fallback=fallback)
    return Proposal(recipe, f"passes on the unsure rows of {first.recipe}")


def _cuts(recipe: Recipe) -> Recipe:
    return Recipe().with_cuts_of(recipe)


def _nearest(ladder: Sequence[float], wanted: float) -> float:
    return min(filter(None, ladder), key=lambda value: abs(value - wanted), default=0.0)


def _step(ladder: Sequence[float], value: float, direction: int) -> float | None:
    return next((each for each in ladder[::direction] if (each - value) * direction > 0), None)
