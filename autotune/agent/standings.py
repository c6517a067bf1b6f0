"""Which variants tried so far promise most, once each is made safe enough."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from autotune.goal import Goal
from autotune.recipe import Recipe
from autotune.trial import Result, Scored, scored

# A cascade's first stage may add this much expected loss, in multiples of the allowed loss.
PLANNED_RISK = 0.5
SECOND_STAGE = 1.35  # in cost, to the fastest that is safe enough
LEAST_SAVING = 0.3  # cost falls at least as this power of the work that is left
SAFE_SHARE = 0.95  # of the allowed loss, where the search rows show what the gate will see


class Standings:
    def __init__(
        self, goal: Goal, shares: Sequence[float], labelled: bool, results: Sequence[Result]
    ) -> None:
        self._goal = goal
        self._shares = shares  # that a cascade may pass on
        self._labelled = labelled
        self._build_s: dict[object, float] = {}
        for result in results:
            if not result.recipe.is_cut:
                known_s = self.building_s(result.recipe)
                self._build_s[family(result.recipe)] = max(result.build_s, known_s)
        fastest: dict[Recipe, Scored] = {}
        for each in sorted(scored(results), key=self.cost):
            fastest.setdefault(each.recipe.numerics(), each)
        self.variants = [e for e in fastest.values() if e.recipe == e.recipe.first_stage()]
        self.whole = [e for e in self.variants if not e.recipe.is_cut and goal.has_hope(e)]
        self._lost = [
            each
            for each in self.variants
            if each.recipe.is_cut
            and not each.recipe.recovery
            and goal.shortfall(each.recipe, each.quality) > 0
        ]
        self._steady_costs = self._steadied()
        self._rank = cache(self._ranked_at)
        self.ranked = self._rank(PLANNED_RISK)
        self.heir_leads = any(each.recipe.inherited for each in self.ranked[:1])

    def rules_out(self, recipe: Recipe, cascading: bool = False) -> bool:
        """Whether it cuts as deep as a cut that lost too much."""
        return any(
            recipe.pruning >= each.recipe.pruning
            and recipe.downsampling >= each.recipe.downsampling
            and (family(recipe) == family(each.recipe) or self._cut_is_to_blame(each))
            for each in self._lost
            if not (cascading and each in self.ranked)
        )

    def cost(self, result: Scored) -> float:
        return self._goal.cost(result.measurement)

    def _steadied(self) -> dict[Recipe, float]:
        """Short timings are noisier than a step of a ladder, but a deeper cut is no slower.

        Nor is a pruned model than the whole one. Downsampling adds work of its own, so it may be.
        """
        lines: dict[Recipe, list[Scored]] = defaultdict(list)
        for each in self.variants:
            lines[each.recipe.uncut().numerics()].append(each)
        return {
            recipe: min(
                self.cost(each) * (work_left(recipe) / work_left(each.recipe)) ** LEAST_SAVING
                for each in line
                if each.recipe == recipe
                or (
                    (each.recipe.is_cut or not recipe.downsampling)
                    and each.recipe.pruning <= recipe.pruning
                    and each.recipe.downsampling <= recipe.downsampling
                )
            )
            for line in lines.values()
            for recipe in (member.recipe for member in line)
        }

    def within(self, factor: float) -> list[Scored]:
        return [e for e in self.whole if self.cost(e) <= factor * self.cost(self.whole[0])]

    def building_s(self, recipe: Recipe) -> float:
        return self._build_s.get(family(recipe), 0)

    def fallback(self, first: Scored, risk: float) -> Scored | None:
        """One as safe as the first stage, if there is one, since their losses add up.

        It answers few rows, so it need only be nearly the fastest. Of those it is the closest to the
        original, which few search rows show better than its changed answers, and then the plainest,
        or each twin would get every cascade again.
        """
        found = self.beside(first, risk) or self.beside(first, None)
        tied = [each for each in found if self.cost(each) <= SECOND_STAGE * self.cost(found[0])]
        return min(tied, key=lambda e: (e.quality.drift, len(e.recipe.options)), default=None)

    def beside(self, first: Scored, risk: float | None) -> list[Scored]:
        """The whole models of its runtime that are this safe, fastest first."""
        limit = math.inf if risk is None else risk * self._goal.allowed_loss
        safe = [each for each in self.whole if each.quality.regret() <= limit]
        return [each for each in safe if each.recipe.runtime == first.recipe.runtime]

    def escalation(self, first: Scored, risk: float) -> float | None:
        """The least share that is safe enough."""
        limit = risk * self._goal.allowed_loss
        shares = (0.0, *self._shares)
        return next((share for share in shares if first.quality.regret(share) <= limit), None)

    def cuts(self, risk: float) -> list[Scored]:
        return [each for each in self._rank(risk) if each.recipe.is_cut]

    def _ranked_at(self, risk: float) -> list[Scored]:
        promises = sorted((self.promise(e, risk), at) for at, e in enumerate(self.variants))
        return [self.variants[at] for promise, at in promises if promise < math.inf]

    def promise(self, result: Scored, risk: float) -> float:
        """What it would cost once it is safe enough, in a cascade if need be."""
        cost = self._steady_costs[result.recipe]
        if not result.recipe.is_cut or not result.quality.regrets:
            safe = self._labelled or not result.recipe.is_cut
            safe |= 1 - result.quality.kept <= SAFE_SHARE * self._goal.allowed_loss
            return cost if safe and self._goal.has_hope(result) else math.inf
        share, second = self.escalation(result, risk), self.fallback(result, risk)
        if share is None or (share and not second):
            return math.inf
        return cost + (share * self.cost(second) if second else 0)

    def _cut_is_to_blame(self, result: Scored) -> bool:
        """And not its arithmetic, which may have left it little room."""
        whole = [e for e in self.whole if family(e.recipe) == family(result.recipe)]
        return all(result.quality.drift > 2 * each.quality.drift for each in whole)


def family(recipe: Recipe) -> tuple[str, str]:
    return recipe.runtime, recipe.quantization


def work_left(recipe: Recipe) -> float:
    return (1 - recipe.pruning) * (1 - recipe.downsampling)


def lags(results: Sequence[Scored], cost: Callable[[Scored], float]) -> list[float]:
    """Each one's cost over that of the cheapest that is at least as safe."""
    costs = np.array(list(map(cost, results)))
    risks = np.array([each.quality.risk for each in results])
    return [cost(each) / costs[risks <= each.quality.risk].min() for each in results]
