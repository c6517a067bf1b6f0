"""Search spaces: the YAML, and the recipes that it allows on this hardware."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, PositiveInt, field_validator

from autotune.agent.allowed import Allowed, Ladders
from autotune.backends import BACKENDS, adapt
from autotune.config import Config, Strict, read_yaml, validate
from autotune.errors import InputError
from autotune.host.hardware import Hardware
from autotune.recipe import Launch, Option, Precision, Quantization, Recipe
from autotune.workload.bundle import Facts

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
_PRESET_FOLDERS = (_PACKAGE / "search_spaces", _PACKAGE.parent / "search_spaces")
# Throughput is timed on calls of this many rows, or fewer where rows are large.
BULK_CALL_ROWS = {"cpu": 256, "cuda": 1024}
BULK_CALL_BYTES = {"cpu": 20_000_000, "cuda": 160_000_000}
BULK_OUTPUT_BYTES = 200_000_000
USUAL_BATCH = 32
MAX_COMBINATIONS = 200_000

Value = TypeVar("Value")
Choices = Annotated[list[Value], Field(min_length=1, max_length=32)]
Shares = Choices[Annotated[float, Field(ge=0, lt=1)]]


class Space(Strict):
    runtime: Choices[str]
    quantization: Choices[Quantization]
    pruning: Shares
    downsampling: Shares
    escalation: Shares
    sparsity: Shares
    spared: Shares
    options: list[Option]
    recovery: Choices[bool]
    precision: Choices[Precision]
    fusion: Choices[bool]
    launch: Choices[Launch]
    batch_size: Choices[Annotated[int, Field(gt=0, le=65_536)]]
    threads: Choices[PositiveInt] | Literal["auto"]
    streams: Choices[PositiveInt] | Literal["auto"]

    @field_validator("*", mode="before")
    @classmethod
    def _accept_one_value(cls, value: object) -> object:
        return value if isinstance(value, list) or value == "auto" else [value]

    @field_validator("runtime")
    @classmethod
    def _known_runtimes(cls, names: list[str]) -> list[str]:
        if unknown := set(names) - set(BACKENDS):
            raise ValueError(f"{', '.join(sorted(unknown))} is not one of {', '.join(BACKENDS)}")
        return names


@dataclass(frozen=True)
class Plan:
    recipes: list[Recipe]
    ladders: Ladders
    original: Recipe
    request_rows: int | None  # None: each recipe is called with its own batch size
    left_out: dict[str, str] = field(repr=False)  # what the space has and cannot run, and why

    def allowed(self, hardware: Hardware, facts: Facts) -> Allowed:
        return Allowed(
            self.recipes, self.ladders, self.original, self.request_rows, hardware, facts
        )


def load_space(reference: str) -> Space:
    folder = next(folder for folder in _PRESET_FOLDERS if folder.is_dir())
    presets = {file.stem: file for file in folder.glob("*.yaml")}
    if reference not in presets and not Path(reference).is_absolute():
        raise InputError(
            f"`space` must be {', '.join(sorted(presets))} or a .yaml file, not {reference}."
        )
    path = presets.get(reference, Path(reference))
    return validate(Space, read_yaml(presets["default"]) | read_yaml(path), str(path))


def plan_recipes(space: Space, config: Config, hardware: Hardware, facts: Facts) -> Plan:
    request_rows, batch_sizes = _batching(space, config, facts, hardware.target)
    wholes, left_out = _whole_recipes(space, hardware, facts, request_rows, batch_sizes)
    if not wholes:
        reasons = "; ".join(f"{name}: {reason}" for name, reason in left_out.items())
        raise InputError(f"No recipe of the space {config.space} runs this model here ({reasons}).")
    ladders = _ladders(space, config, facts)
    left_out |= _unusable_refinements(space, wholes, hardware, facts)
    _check_size(len(wholes) * len(ladders.pruning))
    ratios = dict.fromkeys(ratio for ratio in [*space.pruning, 0] if ratio in ladders.pruning)
    recipes = [
        replace(recipe, pruning=ratio)
        for _, family in itertools.groupby(wholes, lambda each: (each.runtime, each.quantization))
        for ratio, recipe in itertools.product(ratios, family)
    ]
    usual = min(batch_sizes, key=lambda size: abs(size - USUAL_BATCH))
    batch_size = usual if config.objective == "throughput" else max(batch_sizes)
    original = Recipe("onnxruntime", fusion=True) if facts.form == "onnx" else Recipe()
    original = replace(original, batch_size=batch_size, threads=len(hardware.cores))
    return Plan(recipes, ladders, original, request_rows, left_out)


def tell_left_out(reasons: dict[str, str]) -> Iterator[str]:
    for reason in dict.fromkeys(reasons.values()):
        yield f"Left out: {', '.join(n for n, why in reasons.items() if why == reason)} ({reason})."


def _whole_recipes(
    space: Space, hardware: Hardware, facts: Facts, request_rows: int | None, sizes: list[int]
) -> tuple[list[Recipe], dict[str, str]]:
    cores = len(hardware.cores)
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    threads = ([cores] if hardware.gpu else counts) if space.threads == "auto" else space.threads
    dimensions: dict[str, Sequence[Any]] = {
        "runtime": space.runtime,
        "quantization": space.quantization,
        "sparsity": space.sparsity,
        "precision": space.precision,
        "fusion": space.fusion,
        "batch_size": sizes,
        "threads": [count for count in threads if count <= cores],
        "streams": counts if space.streams == "auto" else space.streams,
        "launch": space.launch if hardware.gpu else ["plain"],
    }
    _check_size(math.prod(map(len, dimensions.values())))
    recipes: dict[Recipe, None] = {}
    refusals: dict[str, Counter[str]] = defaultdict(Counter)
    for values in itertools.product(*dimensions.values()):
        recipe = Recipe(**dict(zip(dimensions, values, strict=True)))
        batches = -(-(request_rows or recipe.batch_size) // recipe.batch_size)
        usable = min(recipe.streams or 1, recipe.threads, batches)
        adapted = adapt(replace(recipe, streams=usable if batches > 1 else None), hardware, facts)
        if isinstance(adapted, Recipe):
            recipes[adapted] = None
            continue
        # That a runtime lacks a format says least about why none of them runs it.
        telling = recipe.quantization in BACKENDS[recipe.runtime].quantizations
        for name in _named(recipe):
            refusals[name][adapted] += telling
    running = {name for recipe in recipes for name in _named(recipe)} | {"none", "fp32"}
    left_out = {n: why.most_common(1)[0][0] for n, why in refusals.items() if n not in running}
    launches = [] if hardware.gpu else [each for each in space.launch if each != "plain"]
    return list(recipes), left_out | dict.fromkeys(launches, "needs a GPU")


def _named(recipe: Recipe) -> tuple[str, ...]:
    return recipe.runtime, recipe.quantization, recipe.precision


def _unusable_refinements(
    space: Space, wholes: list[Recipe], hardware: Hardware, facts: Facts
) -> dict[str, str]:
    found: dict[str, str] = {}
    for option in space.options:
        hosts = [each for each in wholes if option in BACKENDS[each.runtime].options]
        answers = [adapt(each.with_option(option), hardware, facts) for each in hosts]
        if answers and all(isinstance(each, str) for each in answers):
            found[option] = str(Counter(answers).most_common(1)[0][0])
    if facts.form != "module":
        techniques = ("pruning", "downsampling", "recovery", "spared")
        found |= dict.fromkeys(techniques, f"needs modules, which a .{facts.form} graph lacks")
    return found


def _check_size(combinations: int) -> None:
    if combinations > MAX_COMBINATIONS:
        raise InputError(f"The space has over {MAX_COMBINATIONS:,} combinations. Narrow it.")


def _ladders(space: Space, config: Config, facts: Facts) -> Ladders:
    saves_time = config.objective != "memory"  # neither of these makes the weights smaller
    cuts = facts.form == "module"
    downsamples = cuts and saves_time and facts.can_downsample
    return Ladders(
        sorted(set(space.pruning)) if cuts else [0.0],
        sorted({0.0, *(space.downsampling if downsamples else ())}),
        sorted({0.0, *(space.escalation if saves_time and facts.can_cascade else ())}),
        recovery=cuts and any(space.recovery),
        spared=sorted(set(space.spared)),
        options=list(dict.fromkeys(space.options)),
    )


def _batching(
    space: Space, config: Config, facts: Facts, target: str
) -> tuple[int | None, list[int]]:
    """The rows of one timed call, and the batch sizes that it may be split into."""
    limit = config.limits.batch_size
    if limit or config.objective != "throughput":
        rows = limit or 1
        sizes = sorted({rows, *(size for size in space.batch_size if size <= rows)})
    else:
        fitting = BULK_CALL_BYTES[target] // max(facts.row_bytes, 1)
        most = min(max(USUAL_BATCH, fitting), BULK_OUTPUT_BYTES // max(facts.output_bytes, 1))
        most = max(most, min(space.batch_size))
        sizes = sorted(size for size in set(space.batch_size) if size <= most)
        rows = max(min(BULK_CALL_ROWS[target], most), *sizes)
    # Under a p99 limit, the batch is what the caller waits for.
    return (None if config.objective == "throughput" and config.limits.p99_ms else rows), sizes
