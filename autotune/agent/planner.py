"""The usual winners first, then the leaders' neighbours, smaller models, and the sampler."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

from autotune.agent.proposal import Proposal
from autotune.agent.shrinking import Ladders, Shrinker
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
    ("onnxruntime", "smoothed", "fp32"),
    ("openvino", "none", "bf16"),
]
_CONVOLUTION_OPENING = [
    ("openvino", "static", "fp32"),
    ("onnxruntime", "static", "fp32"),
    ("onnxruntime", "none", "fp32"),
    ("openvino", "none", "bf16"),
]
_MEMORY_OPENING = [
    ("onnxruntime", "dynamic", "fp32"),
    ("onnxruntime", "int4", "fp32"),
    ("onnxruntime", "none", "fp32"),
]
_GPU_OPENING = [
    ("torch", "none", "fp16", "graphs"),
    ("torch", "none", "fp32", "graphs"),
    ("torch", "none", "fp16", "pinned"),  # for a model that cannot be captured
    ("inductor", "none", "fp16", "graphs"),
]
_OUTSIDERS = [
    ("openvino", "none", "fp32"),
    ("openvino", "dynamic", "fp32"),
    ("inductor", "fp8", "bf16", "graphs"),
]
_TUNABLE = ("precision", "streams", "batch_size", "launch", "threads", "fusion")
LEADERS_TUNED = 3
GPU_GAIN = 10  # in training, over the CPU; a low guess
WITHIN_REACH = 1.6  # of the best; tuning seldom makes up more


class Planner:
    def __init__(
        self,
        recipes: Sequence[Recipe],
        ladders: Ladders,
        original: Recipe,
        goal: Goal,
        builder: Builder,
        sample: Callable[[Sequence[Recipe]], Recipe],
    ) -> None:
        self._recipes = recipes
        self._whole = list(dict.fromkeys(recipe.uncut() for recipe in recipes))
        self._ladders = ladders
        self._original = original
        self._goal = goal
        self._builder = builder
        self._sample = sample
        self._long_shots: set[Recipe] = set()
        self._steps = cache(lambda recipe: {folder.name for folder in builder.folders(recipe)})
        linear = builder.bundle.facts.mostly_linear
        on_cpu = _LINEAR_OPENING if linear else _CONVOLUTION_OPENING
        if linear and goal.objective == "memory":
            on_cpu = _MEMORY_OPENING
        self._opening = self._usual(_GPU_OPENING if builder.hardware.gpu else on_cpu)
        self._outsiders = self._usual(_OUTSIDERS)
        borrows_gpu = builder.hardware.trainer and not builder.hardware.gpu
        self._training_row_s = builder.bundle.facts.row_s / (GPU_GAIN if borrows_gpu else 1)

    def propose(
        self,
        results: Sequence[Result],
        leaders: Sequence[Scored],
        running: Collection[Recipe],
        seconds_left: float,
        interrupted: Sequence[Recipe] = (),
    ) -> Proposal | None:
        """None when nothing is left, or when what is worth trying waits on a running trial."""
        builder = self._builder
        tried = {*running, *(result.recipe for result in results)}
        if self._original not in tried:
            return Proposal(self._original, "the original")
        if any(map(builder.recovery_left_s, running)):  # it has every core
            return None
        is_open = self._still_open(results, tried)
        being_built = {folder for recipe in running for folder in builder.unbuilt(recipe)}

        def ready(recipe: Recipe) -> bool:
            return is_open(recipe) and being_built.isdisjoint(builder.unbuilt(recipe))

        shrinker = Shrinker(self._ladders, self._goal, builder.bundle.facts, results)
        # Timings pause builds, so long shots wait until nothing likelier is running.
        idle = self._long_shots.issuperset(running)
        stages = (
            self._likely(shrinker, results, leaders, running, interrupted),
            self._unlikely(leaders) if idle else (),
            shrinker.recoveries(seconds_left, tried, self._training_row_s),
        )
        for stage, proposals in enumerate(stages):
            for proposal in (each for each in proposals if ready(each.recipe)):
                recovery_s = builder.recovery_left_s(proposal.recipe)
                if recovery_s > seconds_left:
                    continue
                if stage and not recovery_s:
                    self._long_shots.add(proposal.recipe)
                return None if recovery_s and running else proposal
        if not idle:
            return None
        candidates = [
            each for each in self._recipes if not shrinker.standings.rules_out(each) and ready(each)
        ]
        if not candidates:
            return None
        self._long_shots.add(recipe := self._sample(candidates))
        return Proposal(recipe, "chosen by the sampler")

    def _likely(
        self,
        shrinker: Shrinker,
        results: Sequence[Result],
        leaders: Sequence[Scored],
        running: Collection[Recipe],
        interrupted: Sequence[Recipe],
    ) -> Iterator[Proposal]:
        yield from (Proposal(each, "interrupted earlier") for each in interrupted)
        yield from (Proposal(each, "a usual winner") for each in self._opening)
        yield from self._smaller_batches(results)
        # A cut is judged against the best whole model, which must be known first.
        if set(running).isdisjoint(self._opening):
            yield from shrinker.cascades()
            yield from self._neighbours([each for each in leaders[:1] if not each.recipe.is_cut])
            yield from shrinker.transplants()
            yield from shrinker.cuts()

    def _smaller_batches(self, results: Sequence[Result]) -> Iterator[Proposal]:
        for result in results:
            if result.failure and result.failure.kind == "memory":
                for recipe in self._next_values(result.recipe, "batch_size"):
                    yield Proposal(recipe, f"{result.recipe} ran out of memory")

    def _unlikely(self, leaders: Sequence[Scored]) -> Iterator[Proposal]:
        yield from self._neighbours(leaders)
        yield from (Proposal(each, "an occasional winner") for each in self._outsiders)

    def _usual(self, families: Sequence[tuple[str, ...]]) -> list[Recipe]:
        members = [
            [
                each
                for each in self._recipes
                if family == (each.runtime, each.quantization, each.precision, each.launch)[:size]
            ]
            for family, size in zip(families, map(len, families), strict=True)
        ]
        return [min(each, key=self._distance_from_usual) for each in members if each]

    def _distance_from_usual(self, recipe: Recipe) -> tuple[float, ...]:
        # On a GPU, a graph already saves most of what TorchScript would, and needs no export.
        on_gpu = bool(self._builder.hardware.gpu)
        return (
            recipe.pruning,
            recipe.fusion is on_gpu,
            -recipe.batch_size if on_gpu else abs(recipe.batch_size - self._original.batch_size),
            -recipe.threads,
            -(recipe.streams or 1),
        )

    def _neighbours(self, leaders: Sequence[Scored]) -> Iterator[Proposal]:
        """One step in one setting that needs no long build."""
        costs = [self._goal.cost(leader.measurement) for leader in leaders]
        near = [
            e.recipe
            for e, cost in zip(leaders, costs, strict=True)
            if cost <= WITHIN_REACH * costs[0]
        ]
        # What suits a whole model is passed on to its cuts, so only the best cut is tuned again.
        tuned = [each for at, each in enumerate(near) if not at or not each.is_cut]
        for leader, name in itertools.product(tuned[:LEADERS_TUNED], _TUNABLE):
            for whole in self._next_values(leader.uncut(), name):
                recipe = whole.with_cuts_of(leader).with_rule_of(leader)
                yield Proposal(recipe, f"another {name} for {leader}")

    def _next_values(self, recipe: Recipe, name: str) -> list[Recipe]:
        def in_line(other: Recipe) -> bool:
            changed = {key for key, value in vars(other).items() if value != vars(recipe)[key]}
            # Streams cannot outnumber threads or batches, so they may follow those.
            follows = name == "threads" or None in (other.streams, recipe.streams)
            return changed <= {name, "streams" if follows else name}

        line = list(filter(in_line, self._whole))
        values = sorted({getattr(other, name) for other in line} - {None})
        if getattr(recipe, name) not in values:
            return []
        at = values.index(getattr(recipe, name))
        beside = values[max(at - 1, 0) : at] + values[at + 1 : at + 2]
        return [other for other in line if getattr(other, name) in beside]

    def _still_open(
        self, results: Sequence[Result], tried: Collection[Recipe]
    ) -> Callable[[Recipe], bool]:
        """Whether a recipe is untried, and not ruled out by an earlier trial."""
        broken_steps = {result.failure.step for result in results if result.failure}
        inaccurate = {
            each.recipe.numerics()
            for each in scored(results)
            if self._goal.shortfall(each.recipe, each.quality) > 0
        }
        # What ran out of memory may fit with smaller batches.
        too_large = dict.fromkeys(inaccurate, 0)
        for result in results:
            if result.failure:
                numerics = result.recipe.numerics()
                size = result.recipe.batch_size if result.failure.kind == "memory" else 0
                too_large[numerics] = min(size, too_large.get(numerics, size))
        return lambda recipe: (
            recipe not in tried
            and recipe.batch_size < too_large.get(recipe.numerics(), math.inf)
            and recipe.uncut().numerics() not in inaccurate
            and broken_steps.isdisjoint(self._steps(recipe))
        )
