"""The usual winners first, then the leaders' neighbours, then the sampler."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from autotune.backends.builder import Builder
from autotune.goal import Goal
from autotune.recipe import Recipe
from autotune.trial import Result, Scored, scored

# (runtime, quantization, precision), likeliest winner first. An exact one comes early, so that
# even a short search has something that passes.
_LINEAR_OPENING = [
    ("openvino", "static", "fp32"),
    ("onnxruntime", "dynamic", "fp32"),
    ("onnxruntime", "none", "fp32"),
    ("openvino", "none", "bf16"),
    ("openvino", "none", "fp32"),
    ("openvino", "dynamic", "fp32"),
]
_CONVOLUTION_OPENING = [
    ("openvino", "static", "fp32"),
    ("onnxruntime", "static", "fp32"),
    ("onnxruntime", "none", "fp32"),
    ("openvino", "none", "bf16"),
    ("openvino", "none", "fp32"),
]
_GPU_OPENING = [("torch", "none", "fp16"), ("torch", "none", "bf16"), ("torch", "none", "fp32")]
_TUNABLE = ("streams", "batch_size", "threads", "precision", "fusion")
LEADERS_TUNED = 3


@dataclass(frozen=True)
class Proposal:
    recipe: Recipe
    reason: str


class Planner:
    def __init__(
        self,
        recipes: Sequence[Recipe],
        original: Recipe,
        goal: Goal,
        builder: Builder,
        sample: Callable[[Sequence[Recipe]], Recipe],
    ) -> None:
        self._recipes = recipes
        self._original = original
        self._goal = goal
        self._builder = builder
        self._sample = sample
        self._steps = cache(lambda recipe: {folder.name for folder in builder.folders(recipe)})
        self._opening = list(self._opening_recipes())

    def propose(
        self,
        results: Sequence[Result],
        leaders: Sequence[Scored],
        running: Collection[Recipe],
        interrupted: Sequence[Recipe] = (),
    ) -> Proposal | None:
        """None when nothing is left, or when what is worth trying waits on a running trial."""
        untried = self._untried(results, running)
        if self._original not in {*running, *(result.recipe for result in results)}:
            return Proposal(self._original, "the original")
        being_built = {folder for recipe in running for folder in self._builder.unbuilt(recipe)}

        def ready(recipe: Recipe) -> bool:
            return being_built.isdisjoint(self._builder.unbuilt(recipe))

        planned = [
            *(Proposal(recipe, "interrupted earlier") for recipe in interrupted),
            *(Proposal(recipe, "a usual winner") for recipe in self._opening),
            *self._neighbours(leaders[:LEADERS_TUNED], untried),
        ]
        planned = [proposal for proposal in planned if proposal.recipe in untried]
        if planned or not set(running).isdisjoint(self._opening):
            return next((proposal for proposal in planned if ready(proposal.recipe)), None)
        candidates = list(filter(ready, untried))
        return Proposal(self._sample(candidates), "chosen by the sampler") if candidates else None

    def _opening_recipes(self) -> Iterator[Recipe]:
        linear = self._builder.bundle.facts.linear_share > 0.5
        on_cpu = _LINEAR_OPENING if linear else _CONVOLUTION_OPENING
        for family in _GPU_OPENING if self._builder.hardware.gpu else on_cpu:
            members = [
                r for r in self._recipes if (r.runtime, r.quantization, r.precision) == family
            ]
            if members:
                yield min(members, key=self._distance_from_usual)

    def _distance_from_usual(self, recipe: Recipe) -> tuple[float, ...]:
        batch_gap = abs(recipe.batch_size - self._original.batch_size)
        return (
            recipe.pruning,
            recipe.fusion is False,
            batch_gap,
            -recipe.threads,
            -(recipe.streams or 1),
        )

    def _neighbours(
        self, leaders: Sequence[Scored], untried: Collection[Recipe]
    ) -> Iterator[Proposal]:
        """One step in one setting. Pruning comes last, as it alone needs a long build."""
        for names in (_TUNABLE, ("pruning",)):
            for leader in leaders:
                for name in names:
                    for recipe in self._next_values(leader.recipe, name):
                        if recipe in untried:
                            yield Proposal(recipe, f"another {name} for {leader.recipe}")

    def _next_values(self, recipe: Recipe, name: str) -> list[Recipe]:
        def rest(of: Recipe) -> dict[str, object]:
            # Streams cannot outnumber threads or batches, so they may follow those.
            return vars(of) | {name: None} | ({"streams": None} if name == "threads" else {})

        line = [other for other in self._recipes if rest(other) == rest(recipe)]
        values = sorted({getattr(other, name) for other in line} - {None})
        if getattr(recipe, name) not in values:
            return []
        at = values.index(getattr(recipe, name))
        beside = values[max(at - 1, 0) : at] + values[at + 1 : at + 2]
        return [other for other in line if getattr(other, name) in beside]

    def _untried(
        self, results: Sequence[Result], running: Collection[Recipe]
    ) -> dict[Recipe, None]:
        """In the space's order, without what an earlier trial has ruled out."""
        tried = {*running, *(result.recipe for result in results)}
        broken_steps = {result.failure.step for result in results if result.failure}
        inaccurate = {
            each.recipe.numerics()
            for each in scored(results)
            if self._goal.shortfall(each.quality) > 0
        }
        hopeless = inaccurate | {result.recipe.numerics() for result in results if result.failure}
        accurate = {each.recipe.numerics() for each in scored(results)} - inaccurate
        too_much_pruning = min(
            (
                recipe.pruning
                for recipe in inaccurate
                if recipe.pruning
                and (recipe.quantization == "none" or replace(recipe, pruning=0.0) in accurate)
            ),
            default=1.0,
        )
        return dict.fromkeys(
            recipe
            for recipe in self._recipes
            if recipe not in tried
            and recipe.pruning < too_much_pruning
            and recipe.numerics() not in hopeless
            and replace(recipe.numerics(), pruning=0.0) not in inaccurate
            and broken_steps.isdisjoint(self._steps(recipe))
        )
