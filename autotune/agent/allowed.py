"""The space as the agent sees it: what it may propose, and the recipe for a wish."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pydantic import Field, PositiveInt

from autotune.backends import BACKENDS, adapt
from autotune.config import Strict
from autotune.host.hardware import Hardware
from autotune.recipe import Launch, Option, Precision, Quantization, Recipe
from autotune.workload.bundle import Facts

_ARITHMETIC = ("runtime", "quantization", "precision")
_MATCHED = (*_ARITHMETIC, "sparsity", "launch", "fusion", "batch_size", "threads", "streams")


class Wish(Strict):
    """A recipe's settings. Those that are left out take their usual values."""

    runtime: str = Field(max_length=40)
    quantization: Quantization = "none"
    precision: Precision = "fp32"
    pruning: float = 0.0
    downsampling: float = 0.0
    sparsity: float = 0.0
    spared: float = 0.0
    options: tuple[Option, ...] = ()
    fusion: bool | None = None
    launch: Launch | None = None
    batch_size: PositiveInt | None = None
    threads: PositiveInt | None = None
    streams: PositiveInt | None = None


@dataclass(frozen=True)
class Ladders:
    """The values that the space allows, in rising order."""

    pruning: Sequence[float]
    downsampling: Sequence[float]
    escalation: Sequence[float]
    recovery: bool
    spared: Sequence[float] = ()
    options: Sequence[Option] = ()  # in the order in which they are tried


@dataclass(frozen=True)
class Allowed:
    recipes: Sequence[Recipe]
    ladders: Ladders
    original: Recipe
    request_rows: int | None
    hardware: Hardware
    facts: Facts

    @cached_property
    def whole(self) -> list[Recipe]:
        return list(dict.fromkeys(recipe.uncut() for recipe in self.recipes))

    def choices(self) -> dict[str, list[object]]:
        """For each setting of a wish. Not all of them go together."""
        matched = {name: [getattr(each, name) for each in self.whole] for name in _MATCHED}
        found = matched | {n: v for n, v in vars(self.ladders).items() if n in Wish.model_fields}
        return {name: [e for e in dict.fromkeys(v) if e is not None] for name, v in found.items()}

    def recipe(
        self, wish: Wish, most_threads: int | None = None, nearest: bool = False
    ) -> Recipe | str:
        """Or why the space has none. The `nearest` may be pruned, if the space holds no other."""
        matches = self.whole
        for name in _MATCHED:
            wanted, choices = getattr(wish, name), {getattr(each, name) for each in matches}
            if nearest and wanted not in choices and name not in (*_ARITHMETIC, "launch"):
                continue
            if wanted is not None and choices != {None}:
                matches = [each for each in matches if getattr(each, name) == wanted]
            if not matches:
                return self._refusal(wish, name, choices)
        ladders = self.ladders
        if nearest:
            wish = wish.model_copy(update={"pruning": wish.pruning or ladders.pruning[0]})
        for name in ("pruning", "downsampling", "spared"):
            if (wanted := getattr(wish, name)) not in (choices := {0.0, *getattr(ladders, name)}):
                return self._refusal(wish, name, choices)
        if foreign := [each for each in wish.options if each not in ladders.options]:
            return f"the space has no option {foreign[0]}"
        usual = min(matches, key=lambda each: self._distance_from_usual(each, most_threads))
        recipe = replace(usual, pruning=wish.pruning, downsampling=wish.downsampling)
        recipe = replace(recipe, spared=wish.spared, options=tuple(sorted(set(wish.options))))
        return adapt(recipe, self.hardware, self.facts)

    def _refusal(self, wish: Wish, name: str, choices: set[object]) -> str:
        listed = ", ".join(map(str, sorted(choices - {None}, key=lambda e: (len(str(e)), str(e)))))
        refusal = f"`{name}` can be {listed} here, not {getattr(wish, name)}"
        if name not in _ARITHMETIC or wish.runtime not in BACKENDS:
            return refusal
        plain = Recipe(wish.runtime, wish.quantization, precision=wish.precision, fusion=True)
        why = adapt(plain, self.hardware, self.facts)
        return f"{refusal} ({why})" if isinstance(why, str) else refusal

    def _distance_from_usual(self, recipe: Recipe, most_threads: int | None) -> tuple[float, ...]:
        # On a GPU, a graph already saves most of what TorchScript would, and needs no export.
        on_gpu = bool(self.hardware.gpu)
        return (
            recipe.sparsity,
            recipe.fusion is on_gpu,
            -recipe.batch_size if on_gpu else abs(recipe.batch_size - self.original.batch_size),
            max(0, recipe.threads - (most_threads or recipe.threads)),
            -recipe.threads,
            -(recipe.streams or 1),
        )
