"""Which variants tried so far promise most, once each is made safe enough."""

import math
from collections.abc import Sequence

from autotune.goal import Goal
from autotune.recipe import Recipe
from autotune.trial import Result, Scored, scored

# A cascade's first stage may add this much expected loss, in multiples of the allowed loss.
PLANNED_RISK = 0.5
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
        self.ranked = self._rank(PLANNED_RISK)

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

    def _steady_cost(self, result: Scored) -> float:
        """Short timings are noisier than a step of a ladder, but a deeper cut is no slower."""
        recipe = result.recipe
        return min(
            self.cost(each) * (_work_left(recipe) / _work_left(each.recipe)) ** LEAST_SAVING
            for each in self.variants
            if each is result
            or (
                each.recipe.is_cut
                and each.recipe.uncut().numerics() == recipe.uncut().numerics()
                and each.recipe.pruning <= recipe.pruning
                and each.recipe.downsampling <= recipe.downsampling
            )
        )

    def within(self, factor: float) -> list[Scored]:
        return [e for e in self.whole if self.cost(e) <= factor * self.cost(self.whole[0])]

    def building_s(self, recipe: Recipe) -> float:
        return self._build_s.get(family(recipe), 0)

    def fallback(self, first: Scored, risk: float) -> Scored | None:
        """One as safe as the first stage, if there is one, since their losses add up."""
        return next(iter(self.beside(first, risk) or self.beside(first, None)), None)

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

    def _rank(self, risk: float) -> list[Scored]:
        promises = {each: self.promise(each, risk) for each in self.variants}
        return sorted((e for e in promises if promises[e] < math.inf), key=promises.__getitem__)

    def promise(self, result: Scored, risk: float) -> float:
        """What it would cost once it is safe enough, in a cascade if need be."""
        if not result.recipe.is_cut or not result.quality.regrets:
            safe = self._labelled or not result.recipe.is_cut
            safe |= 1 - result.quality.kept <= SAFE_SHARE * self._goal.allowed_loss
            return self._steady_cost(result) if safe and self._goal.has_hope(result) else math.inf
        share, second = self.escalation(result, risk), self.fallback(result, risk)
        if share is None or (share and not second):
            return math.inf
        return self._steady_cost(result) + (share * self.cost(second) if second else 0)

    def _cut_is_to_blame(self, result: Scored) -> bool:
        """And not its arithmetic, which may have left it little room."""
        whole = [e for e in self.whole if family(e.recipe) == family(result.recipe)]
        return all(result.quality.drift > 2 * each.quality.drift for each in whole)


def family(recipe: Recipe) -> tuple[str, str]:
    return recipe.runtime, recipe.quantization


def _work_left(recipe: Recipe) -> float:
    return (1 - recipe.pruning) * (1 - recipe.downsampling)
