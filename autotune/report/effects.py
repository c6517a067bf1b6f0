"""Which settings mattered, by the pairs of trials that differ in nothing else."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import geometric_mean, mean

from autotune.goal import Goal
from autotune.recipe import Recipe
from autotune.trial import Result

# With the settings that cannot stay as they are when it changes.
_SETTINGS: dict[str, tuple[str, ...]] = {
    "runtime": ("fusion", "streams"),
    "quantization": (),
    "precision": (),
    "fusion": (),
    "pruning": (),
    "downsampling": (),
    "escalation": ("fallback", "tempered"),
    "batch_size": ("streams",),
    "threads": ("streams",),
    "streams": (),
    "launch": (),
    "options": (),
    "spared": (),
    "sparsity": (),
}


@dataclass(frozen=True)
class Effect:
    setting: str
    before: str
    after: str
    gain: float  # on the objective
    kept_change: float | None
    pairs: int


def effects(results: Iterable[Result], goal: Goal) -> list[Effect]:
    """The largest of each setting, in the direction that gains, and the largest first."""
    timed = {e.recipe: (goal.cost(e.measurement), e.quality) for e in results if e.measurement}
    found, plain = [], vars(Recipe())
    for name, followers in _SETTINGS.items():
        alike: dict[Recipe, dict[str, Recipe]] = defaultdict(dict)
        for recipe in timed:
            rest = replace(recipe, **{each: plain[each] for each in (name, *followers)})
            best = alike[rest].setdefault(value := _spelled(getattr(recipe, name)), recipe)
            alike[rest][value] = min(best, recipe, key=lambda each: timed[each][0])
        pairs = defaultdict(list)
        for group in alike.values():
            for before, after in itertools.permutations(group, 2):
                pairs[before, after].append((timed[group[before]], timed[group[after]]))
        for (before, after), each in pairs.items():
            gain = geometric_mean(old / new for (old, _), (new, _) in each)
            changes = [new.kept - old.kept for (_, old), (_, new) in each if old and new]
            if gain > 1:
                found.append(
                    Effect(name, before, after, gain, mean(changes) if changes else None, len(each))
                )
    largest = {each.setting: each for each in sorted(found, key=lambda each: each.gain)}
    return sorted(largest.values(), key=lambda each: -each.gain)


def _spelled(value: object) -> str:
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    return f"{value:.0%}" if isinstance(value, float) else str(value).lower()
