"""What the trials so far have shown, in a form that does not grow slower with their number."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from autotune.agent.standings import PLANNED_RISK, family, lags, work_left
from autotune.goal import Goal
from autotune.measure.quality import Quality
from autotune.measure.server import Measurement
from autotune.recipe import Recipe
from autotune.trial import Result, Scored, Shortcuts, scored

MOST_NOTABLE, MOST_UNSCORED = 96, 16
OUT_OF_REACH = 2  # times the leader's cost, even if threads and cuts gave all that they can
# A variant is written off when it loses this many times what the search tolerates, but a
# cascade's first stage may change many answers.
HOPELESS_LOSS, LEAST_FIRST_STAGE = 2, 0.8


class Evidence:
    def __init__(self, goal: Goal, original: Recipe, results: Iterable[Result] = ()) -> None:
        self.goal = goal
        self.tried: set[Recipe] = set()
        self.notable: list[Result] = []  # those that could still decide something
        self.original: Scored | None = None
        self.original_recipe = original
        self._qualities: dict[Recipe, Quality] = {}
        self._timings: dict[Recipe, dict[Recipe, Measurement]] = defaultdict(dict)
        for result in results:
            self.add(result)

    def add(self, result: Result) -> None:
        recipe = result.recipe
        self.tried.add(recipe)
        if result.measurement and not result.failure:
            self._timings[_any_threads(recipe)][recipe] = result.measurement
        for each in scored([result]):
            self._qualities.setdefault(recipe.numerics(), each.quality)
            self.original = each if recipe == self.original_recipe else self.original
        self.notable.append(result)
        if len(self.notable) > MOST_NOTABLE:
            dull = self._least_notable()
            self.notable = [each for each in self.notable if each.recipe != dull]

    def timings(self, recipe: Recipe) -> dict[Recipe, Measurement]:
        """Of this recipe at any count of threads and streams."""
        return self._timings.get(_any_threads(recipe), {})

    def leaders(self) -> list[Scored]:
        """The likeliest champions, best first: one for each way of computing."""
        if self.original is None:
            return []
        hopefuls = [
            each
            for each in filter(self.goal.has_hope, scored(self.notable))
            if not each.recipe.is_cut or each.quality.regret() <= self.goal.allowed_loss
        ]
        best: dict[object, Scored] = {}
        for each in sorted([*hopefuls, self.original], key=self.cost):
            best.setdefault((family(each.recipe), each.recipe.is_cut, each.quality.exact), each)
        return list(best.values())

    def is_out_of_reach(self, recipe: Recipe, leader: Scored) -> bool:
        """By the timings of the whole model, run in the same way."""
        costs = [
            self.goal.cost(found) * min(1, whole.threads / recipe.threads)
            for whole, found in self.timings(recipe.uncut()).items()
        ]
        beaten = min(costs, default=0) * work_left(recipe) > OUT_OF_REACH * self.cost(leader)
        return beaten and self.goal.has_hope(leader)

    def shortcuts(self, recipe: Recipe, can_cascade: bool) -> Shortcuts:
        if recipe == self.original_recipe:
            return Shortcuts()
        hopefuls = list(filter(self.goal.has_hope, scored(self.notable)))
        # Only an uncut variant that changes few answers is likely enough to pass.
        safe_ms = [
            e.measurement.timing.ms_per_row
            for e in hopefuls
            if self.goal.objective != "memory" and not e.recipe.is_cut
            if e.quality.regret() <= PLANNED_RISK * self.goal.allowed_loss
        ]
        hopeless = 1 - HOPELESS_LOSS * (1 - self.goal.search_floor)
        plain = _any_switches(recipe)
        return Shortcuts(
            self._qualities.get(recipe.numerics()),
            tuple(each.measurement for each in hopefuls if each.quality.exact),
            min(hopeless, LEAST_FIRST_STAGE) if can_cascade else hopeless,
            OUT_OF_REACH * min(safe_ms, default=math.inf),
            tuple(e.recipe for e in self.notable if _any_switches(e.recipe) == plain),
        )

    def cost(self, result: Scored) -> float:
        return self.goal.cost(result.measurement)

    def _least_notable(self) -> Recipe:
        unscored = [each.recipe for each in self.notable if not each.quality]
        if len(unscored) > MOST_UNSCORED:
            return unscored[0]
        results = sorted(scored(self.notable), key=self.cost)
        hopefuls = list(filter(self.goal.has_hope, results))
        lag = {e.recipe: lag for e, lag in zip(hopefuls, lags(hopefuls, self.cost), strict=True)}
        # The best of each whole model carries cuts, and the gentlest lost cut bounds them.
        landmarks: dict[object, Recipe] = {}
        for recipe in sorted((each.recipe for each in results), key=work_left, reverse=True):
            kind = family(recipe), recipe.precision, recipe.is_cut, recipe in lag
            landmarks.setdefault(kind, recipe)
        kept = {self.original_recipe, *landmarks.values()}
        return max(
            (each.recipe for each in reversed(results)),
            key=lambda each: (each not in kept, not each.recovery, lag.get(each, math.inf)),
        )


def _any_threads(recipe: Recipe) -> Recipe:
    return replace(recipe, threads=1, streams=None)


def _any_switches(recipe: Recipe) -> Recipe:
    """Without the settings that often leave every output as it is."""
    return replace(recipe.numerics(), fusion=None, options=())
