"""A recipe to try, and why."""

from typing import NamedTuple

from autotune.recipe import Recipe


class Proposal(NamedTuple):
    recipe: Recipe
    reason: str
