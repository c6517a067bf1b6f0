"""Which recipes earlier failures rule out."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from autotune.backends.builder import Builder
from autotune.goal import Goal
from autotune.recipe import Recipe
from autotune.trial import Failure, Result

Traits = frozenset[tuple[str, object]]
_TRAITS = ("runtime", "quantization", "precision", "fusion", "launch", "options", "spared")


class Exclusions:
    def __init__(self, goal: Goal, builder: Builder) -> None:
        self._goal = goal
        self._builder = builder
        self._broken_steps: set[str] = set()
        self._inaccurate: set[Recipe] = set()
        self._too_large: dict[Recipe, int] = {}
        self._families = Families()

    def add(self, result: Result) -> None:
        recipe, failure, numerics = result.recipe, result.failure, result.recipe.numerics()
        self._families.add(result)
        if result.quality and self._goal.shortfall(recipe, result.quality) > 0:
            self._inaccurate.add(numerics)
        if failure:
            self._broken_steps |= {failure.step} if failure.step else set()
            # What ran out of memory may fit with smaller batches.
            size = recipe.batch_size if failure.kind == "memory" else 0
            self._too_large[numerics] = min(size, self._too_large.get(numerics, size))

    def cannot_be_built(self, recipe: Recipe) -> bool:
        """A step that fails on the whole model is taken to fail on its cuts."""
        stages = (recipe, recipe.uncut()) if self._broken_steps else ()
        folders = (folder for each in stages for folder in self._builder.folders(each))
        return any(folder.name in self._broken_steps for folder in folders)

    def rule_out(self, recipe: Recipe) -> bool:
        numerics = recipe.numerics()
        return (
            recipe.batch_size >= self._too_large.get(numerics, math.inf)
            or not self._inaccurate.isdisjoint((numerics, numerics.uncut()))
            or self._families.include(recipe)
            or self.cannot_be_built(recipe)
        )


class Families:
    """Of recipes that were built, and then crashed for one cause."""

    def __init__(self) -> None:
        self._crashed: dict[tuple[str, str], set[Traits]] = defaultdict(set)
        self._working: set[Traits] = set()
        self._found: list[Traits] = []

    def add(self, result: Result) -> None:
        recipe, failure = result.recipe, result.failure
        if not failure:
            self._working.add(_traits(recipe))
        elif is_crash(failure) and recipe == recipe.uncut():
            self._crashed[recipe.runtime, re.sub(r"\d+", "", failure.cause)].add(_traits(recipe))
        self._found = list(self._suspects())

    def include(self, recipe: Recipe) -> bool:
        return any(family <= _traits(recipe) for family in self._found)

    def _suspects(self) -> Iterator[Traits]:
        """What all of one cause share, or each alone; but nothing that has been seen to work."""
        for crashed in self._crashed.values():
            for family in {frozenset.intersection(*crashed), *crashed}:
                if not any(family <= each for each in self._working):
                    yield family


def is_crash(failure: Failure) -> bool:
    return failure.kind in ("error", "crash") and not failure.step


def _traits(recipe: Recipe) -> Traits:
    return frozenset((name, getattr(recipe, name)) for name in _TRAITS)
