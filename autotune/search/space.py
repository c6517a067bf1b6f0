"""Search spaces: the YAML, and the recipes that it allows on this hardware."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, PositiveInt, field_validator

from autotune.agent.shrinking import Ladders
from autotune.backends import BACKENDS
from autotune.config import Config, Strict, read_yaml, validate
from autotune.errors import InputError
from autotune.host.hardware import Hardware
from autotune.recipe import Launch, Precision, Quantization, Recipe
from autotune.workload.bundle import Facts

_PACKAGE = Path(__file__).parents[1]
# Inside the package in a wheel, beside it in a checkout.
_PRESET_FOLDERS = (_PACKAGE / "search_spaces", _PACKAGE.parent / "search_spaces")
# Throughput is timed on calls of this many rows, or fewer where rows are large.
BULK_CALL_ROWS = {"cpu": 256, "cuda": 1024}
BULK_CALL_BYTES = {"cpu": 20_000_000, "cuda": 160_000_000}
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
    wholes = _whole_recipes(space, hardware, facts, request_rows, batch_sizes)
    if not wholes:
        raise InputError(f"No recipe of the space {config.space} runs this model on this hardware.")
    _check_size(len(wholes) * len(space.pruning))
    recipes = [
        replace(recipe, pruning=ratio)
        for _, family in itertools.groupby(wholes, lambda each: (each.runtime, each.quantization))
        for ratio, recipe in itertools.product(dict.fromkeys(space.pruning), family)
    ]
    usual = min(batch_sizes, key=lambda size: abs(size - USUAL_BATCH))
    batch_size = usual if config.objective == "throughput" else max(batch_sizes)
    original = Recipe(batch_size=batch_size, threads=len(hardware.cores))
    return Plan(recipes, _ladders(space, config, facts), original, request_rows)


def _whole_recipes(
    space: Space, hardware: Hardware, facts: Facts, request_rows: int | None, sizes: list[int]
) -> list[Recipe]:
    cores = len(hardware.cores)
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    threads = ([cores] if hardware.gpu else counts) if space.threads == "auto" else space.threads
    dimensions: dict[str, Sequence[Any]] = {
        "runtime": space.runtime,
        "quantization": space.quantization,
        "precision": space.precision,
        "fusion": space.fusion,
        "batch_size": sizes,
        "threads": [count for count in threads if count <= cores],
        "streams": counts if space.streams == "auto" else space.streams,
        "launch": space.launch if hardware.gpu else ["plain"],
    }
    _check_size(math.prod(map(len, dimensions.values())))
    recipes: dict[Recipe, None] = {}
    for values in itertools.product(*dimensions.values()):
        recipe = Recipe(**dict(zip(dimensions, values, strict=True)))
        batches = -(-(request_rows or recipe.batch_size) // recipe.batch_size)
        usable = min(recipe.streams or 1, recipe.threads, batches)
        recipe = replace(recipe, streams=usable if batches > 1 else None)
        if adapted := BACKENDS[recipe.runtime].adapt(recipe, hardware, facts):
            recipes[adapted] = None
    return list(recipes)


def _check_size(combinations: int) -> None:
    if combinations > MAX_COMBINATIONS:
        raise InputError(f"The space has over {MAX_COMBINATIONS:,} combinations. Narrow it.")


def _ladders(space: Space, config: Config, facts: Facts) -> Ladders:
    saves_time = config.objective != "memory"  # neither of these makes the weights smaller
    return Ladders(
        sorted(set(space.pruning)),
        sorted({0.0, *(space.downsampling if saves_time and facts.can_downsample else ())}),
        sorted({0.0, *(space.escalation if saves_time and facts.can_cascade else ())}),
        recovery=any(space.recovery),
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
        most = max(USUAL_BATCH, fitting, min(space.batch_size))
        sizes = sorted(size for size in set(space.batch_size) if size <= most)
        rows = max(min(BULK_CALL_ROWS[target], most), *sizes)
    # Under a p99 limit, the batch is what the caller waits for.
    return (None if config.objective == "throughput" and config.limits.p99_ms else rows), sizes
