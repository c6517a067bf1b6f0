"""What won before, as recipes for this search."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from autotune.agent.allowed import Allowed, Wish
from autotune.agent.proposal import Proposal
from autotune.recipe import Recipe, Round
from autotune.workload.bundle import Facts

SIMILAR_SIZE, MOST_SIMILAR = 4, 2  # a factor in the weights; searches that are recalled
RECOVERY_SHARE = 0.4  # of the time that is left


@dataclass(frozen=True)
class Precedent:
    """An earlier search's winner, on this kind of hardware."""

    name: str
    kind: str
    weights_mb: float
    recipe: Recipe


def kind_of(facts: Facts, objective: str) -> str:
    """Models of one kind tend to be fastest in one way."""
    inputs = "images" if facts.can_downsample else "arrays" if facts.row_bytes else "texts"
    layers = "linear" if facts.mostly_linear else "convolutional"
    return f"{layers} {facts.scoring.task} of {inputs} for {objective}"


def recall(
    allowed: Allowed,
    objective: str,
    champion: Recipe | None,
    precedents: Sequence[Precedent],
    legacy: str | None = None,
) -> list[Proposal]:
    """The last champion, from its `legacy` or afresh, then the winners of similar models, uncut."""
    facts, found = allowed.facts, []
    if champion and (again := _admitted(allowed, champion)):
        # The whole model comes first: it is the safe result, and what a cut is judged against.
        steps = [again.uncut(), again, again.first_stage()]
        found += [Proposal(each, "from the last champion's recipe") for each in steps]
        if legacy and again.is_cut and allowed.ladders.recovery:
            heir = replace(again, recovery=(Round(again.pruning, 0),), inherited=legacy)
            steps = [heir.first_stage(), heir]
            found += [Proposal(each, "inherits the last champion's cuts") for each in steps]

    def distance(precedent: Precedent) -> float:
        return abs(math.log((precedent.weights_mb + 0.01) / (facts.weights_mb + 0.01)))

    alike = [each for each in precedents if each.kind == kind_of(facts, objective)]
    similar: dict[Recipe, str] = {}
    for each in sorted(alike, key=distance):
        recipe = _admitted(allowed, each.recipe.uncut())
        if recipe and distance(each) <= math.log(SIMILAR_SIZE) and len(similar) < MOST_SIMILAR:
            similar.setdefault(recipe, f"won for {each.name}, a similar model")
    return found + [Proposal(*each) for each in similar.items()]


def slow_to_redo(recalled: Sequence[Proposal]) -> list[Proposal]:
    """Those that need training, or a survey that an heir could make needless."""
    has_heir = any(each.recipe.inherited for each in recalled)
    return [
        each
        for each in recalled
        if each.recipe.recovery_s or (has_heir and each.recipe.is_cut and not each.recipe.inherited)
    ]


def within_time(proposals: Sequence[Proposal], seconds_left: float) -> Iterator[Proposal]:
    """Rounds of recovery that found their depth step by step become one round at that depth."""
    for recipe, reason in proposals:
        seconds = int(min(recipe.recovery_s, RECOVERY_SHARE * seconds_left))
        rounds = (Round(recipe.pruning, seconds, recipe.recovery[-1].bits),) if seconds > 0 else ()
        yield Proposal(replace(recipe, recovery=rounds), reason)


def _admitted(allowed: Allowed, recipe: Recipe) -> Recipe | None:
    """As much of it as today's space holds."""
    ladders = allowed.ladders
    if recipe.pruning not in ladders.pruning or recipe.downsampling not in ladders.downsampling:
        recipe = recipe.uncut()
    try:
        wish = Wish(**{name: getattr(recipe, name) for name in Wish.model_fields})
    except ValueError:  # a newer release's
        return None
    if not isinstance(found := allowed.recipe(wish, nearest=True), Recipe):
        return None
    rounds = recipe.recovery if ladders.recovery else ()
    if rounds and recipe.inherited:  # whose training took an unknown time
        rounds = (rounds[-1]._replace(seconds=sys.maxsize),)
    found = replace(found, recovery=rounds)
    second = recipe.fallback and _admitted(allowed, recipe.fallback)
    cascades = allowed.facts.can_cascade and recipe.escalation in ladders.escalation
    return found.with_rule_of(recipe) if cascades and (second or recipe.tempered) else found
