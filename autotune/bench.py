"""The processes in which a recipe is built and served."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.backends import adapt
from autotune.backends.builder import Builder, cpu_seconds, reuse_memory
from autotune.host.nursery import nursery
from autotune.host.sandbox import Confines, Sandbox
from autotune.measure.server import Server
from autotune.recipe import Recipe
from autotune.runtime.manifest import Settings
from autotune.runtime.predictor import Predictor
from autotune.workload.bundle import Part

# A call that takes this many times longer than expected, plus the grace, is taken to hang.
PATIENCE, GRACE_S = 5, 10.0
LOAD_S, LOADED_MB_PER_S = 60, 5  # a slower load is taken to hang too
TEXTS_A_CALL, TEXTS_A_STREAM, MOST_STREAMS = 64, 8, 16  # in scoring; larger batches pad more


@dataclass(frozen=True)
class Bench:
    """Where and how the recipes of one search are tried."""

    builder: Builder
    confines: Confines
    request_rows: int | None = None  # of one call; None: the recipe's batch size
    tuned_batches: bool = False
    needs_p99: bool = False
    nursery: Path | None = None  # that builds are forked from; what is timed never is

    def rows_per_call(self, recipe: Recipe) -> int:
        return self.request_rows or recipe.batch_size

    def rows_per_scored_call(self, recipe: Recipe) -> int:
        """Texts run faster together, unless that changes their outputs or needs compiling."""
        together = self.builder.bundle.interface.text and not self.confines.gpu
        together = together and not recipe.depends_on_batch and "compiled" not in recipe.options
        return max(self.rows_per_call(recipe), TEXTS_A_CALL if together else 1)

    def settings(self, recipe: Recipe) -> Settings:
        return self.builder.settings(recipe, self.tuned_batches)

    @contextmanager
    def warmed(self) -> Iterator["Bench"]:
        """The same, with builds that start with their libraries imported."""
        if self.confines.gpu:
            yield self
            return
        with nursery(self.confines, self.builder.import_libraries) as address:
            yield replace(self, nursery=address)

    def build(self, recipe: Recipe) -> tuple[float, dict[str, float]]:
        """Returns the CPU seconds that it took, and the seconds of each step."""
        if not self.builder.unbuilt(recipe):
            return 0.0, {}
        recovery_s, trainer = self.builder.recovery_left_s(recipe), self.builder.hardware.trainer
        gpu = trainer.uuid if recovery_s and trainer else self.confines.gpu
        timeout_s = self.confines.timeout_s + recovery_s
        with Sandbox(replace(self.confines, timeout_s=timeout_s, gpu=gpu), self.nursery) as sandbox:
            sandbox.call(reuse_memory)
            steps_s = sandbox.call(self.builder.build, recipe)
            return sandbox.call(cpu_seconds), steps_s

    def loader(self, recipe: Recipe) -> Callable[[], Predictor]:
        return partial(Predictor, self.builder.artifact(recipe), self.settings(recipe))

    def bulk_loader(self, recipe: Recipe) -> Callable[[], Predictor] | None:
        """With a stream for each core, which single rows keep busier than they do threads."""
        builder, count = self.builder, min(len(self.confines.cores), MOST_STREAMS)
        spread = replace(recipe, threads=count, streams=count)
        has_streams = adapt(spread, builder.hardware, builder.bundle.facts) == spread
        if self.confines.gpu or self.rows_per_call(recipe) > 1 or not has_streams:
            return None
        rows = min(self.rows_per_scored_call(recipe), TEXTS_A_STREAM)
        settings = replace(self.settings(spread), max_batch_size=rows)
        return partial(Predictor, builder.artifact(recipe), settings)

    @contextmanager
    def serve(
        self, recipe: Recipe, load: Callable[[], Any] | None = None, timed: Part | None = None
    ) -> Iterator[Sandbox]:
        """A fresh process that only serves this variant, pinned to as many cores as it uses."""
        if load is None:
            self.build(recipe)
            load = self.loader(recipe)
        cores = self.confines.cores[: recipe.threads]
        bundle, rows = self.builder.bundle, self.rows_per_call(recipe)
        timeout_s = LOAD_S + bundle.facts.weights_mb / LOADED_MB_PER_S
        timeout_s += PATIENCE * rows * bundle.facts.row_s * len(self.confines.cores)  # one call
        if "compiled" in recipe.options:  # which it does as it loads
            timeout_s = self.confines.timeout_s
        with Sandbox(replace(self.confines, cores=cores, threads=None)) as sandbox:
            # PyTorch counts its own GPU memory.
            watched = self.confines.gpu if recipe.runtime == "onnxruntime" else None
            sandbox.host(Server, load, timed or bundle.search, rows, watched, timeout_s=timeout_s)
            yield sandbox
