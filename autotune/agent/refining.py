"""Second tries at a recipe: in parts, with layers spared, or with one of its runtime's switches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from autotune.agent.allowed import Ladders
from autotune.agent.proposal import Proposal
from autotune.backends import adapt
from autotune.backends.builder import Builder
from autotune.goal import Goal
from autotune.recipe import Option, Recipe
from autotune.trial import Result, Scored, scored

WORTH_REPAIRING = 0.85  # of the best whole model's cost, since sparing layers takes some back
_CALIBRATIONS: tuple[Option, ...] = ("percentile", "entropy")
_OVERFLOWS = ("OverflowError", "its outputs hold NaN")


@dataclass(frozen=True)
class Refiner:
    ladders: Ladders
    goal: Goal
    builder: Builder

    def in_parts(self, blocked: Iterable[Recipe]) -> Iterator[Proposal]:
        """For recipes that share a step which failed."""
        for recipe in blocked:
            yield from self._with(recipe, ["parts"], f"{recipe} cannot be built whole")

    def repairs(self, results: Sequence[Result]) -> Iterator[Proposal]:
        """For a whole model that would lead, had its arithmetic kept the accuracy."""
        goal = self.goal
        whole = [each for each in scored(results) if each.recipe == each.recipe.uncut()]
        best = min((goal.cost(e.measurement) for e in whole if goal.has_hope(e)), default=0)
        for each in sorted(whole, key=lambda each: goal.cost(each.measurement)):
            leads = goal.cost(each.measurement) < WORTH_REPAIRING * best
            if leads and goal.shortfall(each.recipe, each.quality) > 0:
                reason = f"{each.recipe} is fast, but loses too much"
                yield from self._sparing_more(each.recipe, reason)
                if not each.recipe.spared:
                    yield from self._with(each.recipe, _CALIBRATIONS, reason)
        for result in results:
            if result.failure and result.failure.cause.startswith(_OVERFLOWS):
                yield from self._sparing_more(result.recipe, f"{result.recipe} overflows")

    def switches(self, leaders: Sequence[Scored]) -> Iterator[Proposal]:
        options = [each for each in self.ladders.options if each != "parts"]
        for recipe in (each.recipe.first_stage() for each in leaders):  # a rule follows if it gains
            yield from self._with(recipe, options, f"a switch for {recipe}")
        # The holdout may be harder than the search rows, so the gate's walk needs a safer step.
        for leader in leaders[:1]:
            if not leader.quality.exact and not leader.recipe.spared:
                yield from self._sparing_more(leader.recipe, f"a safer {leader.recipe}")

    def _sparing_more(self, recipe: Recipe, reason: str) -> Iterator[Proposal]:
        shares = [share for share in self.ladders.spared if share > recipe.spared]
        return self._possible([replace(recipe, spared=share) for share in shares[:1]], reason)

    def _with(self, recipe: Recipe, options: Iterable[Option], reason: str) -> Iterator[Proposal]:
        new = [
            each for each in options if each in self.ladders.options and each not in recipe.options
        ]
        return self._possible(map(recipe.with_option, new), reason)

    def _possible(self, recipes: Iterable[Recipe], reason: str) -> Iterator[Proposal]:
        for recipe in recipes:
            adapted = adapt(recipe, self.builder.hardware, self.builder.bundle.facts)
            if isinstance(adapted, Recipe):
                yield Proposal(adapted, reason)
