"""Runs a recipe's steps, each cached under a hash of the workload and the steps before it."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock

from autotune.backends import BACKENDS, cascades, cuts
from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.runtime.manifest import INTERFACE_FILE, TOKENIZER_FILE, Settings
from autotune.state import State
from autotune.storage import digest, new_folder
from autotune.workload.bundle import Bundle

# Calls larger than the tuned batch are split into batches of about this many bytes or rows.
BULK_BYTES, BULK_ROWS, BULK_TEXTS = 5_000_000, 1024, 32


@dataclass(frozen=True)
class Builder:
    bundle: Bundle
    hardware: Hardware
    prunes_by_size: bool = False  # and not by time

    def folders(self, recipe: Recipe) -> list[Path]:
        """Where each step's result is or will be: beside the bundle, or with the study's state."""
        cache = self.bundle.folder.parent
        key = digest(self.bundle.folder.name, self.hardware.describe())
        folders = []
        for step in self._steps(recipe):
            key = digest(key, str(step))
            parent = State(cache.parent).recovered if step.recovery_s else cache
            folders.append(parent / f"build-{key}")
        return folders

    def artifact(self, recipe: Recipe) -> Path:
        return [self.bundle.original, *self.folders(recipe)][-1]

    def unbuilt(self, recipe: Recipe) -> list[Path]:
        """The steps after the last one that is cached."""
        folders = self.folders(recipe)
        built = [at + 1 for at, folder in enumerate(folders) if folder.exists()]
        return folders[max(built, default=0) :]

    def recovery_left_s(self, recipe: Recipe) -> int:
        steps = self._steps(recipe)
        return sum(step.recovery_s for step in steps[len(steps) - len(self.unbuilt(recipe)) :])

    def build(self, recipe: Recipe) -> None:
        folders, unbuilt = self.folders(recipe), self.unbuilt(recipe)
        if unbuilt and recipe.fallback:
            self.build(recipe.fallback)
        fallback = self.artifact(recipe.fallback) if recipe.fallback else None
        sources = [self.bundle.original, *folders]
        for step, source, folder in zip(self._steps(recipe), sources, folders, strict=False):
            if folder in unbuilt:
                with FileLock(self.bundle.folder.with_name(f"{folder.name}.lock")):
                    if not folder.exists():
                        self._run(step, source, folder, fallback)

    def settings(self, recipe: Recipe, tuned_batches: bool = False) -> Settings:
        """With `tuned_batches`, the recipe's batch size is the best one for large calls too."""
        row_bytes = self.bundle.facts.row_bytes
        bulk = min(BULK_ROWS, BULK_BYTES // row_bytes) if row_bytes else BULK_TEXTS
        exact = tuned_batches or recipe.depends_on_batch
        quantized = any(each and each.quantization != "none" for each in (recipe, recipe.fallback))
        return Settings(
            runtime=recipe.runtime,
            device=self.hardware.target,
            precision=recipe.precision,
            fusion=bool(recipe.fusion),
            batch_size=recipe.batch_size,
            max_batch_size=recipe.batch_size if exact else max(bulk, recipe.batch_size),
            threads=recipe.threads,
            streams=recipe.streams or 1,
            needs_vnni=quantized and self.hardware.vnni and not self.hardware.gpu,
            launch=recipe.launch,
        )

    def _steps(self, recipe: Recipe) -> list[Step]:
        # Cuts come first: they need the module, and int8 ranges must be those of what is left.
        steps = cuts.steps(recipe, self.bundle.facts, self.prunes_by_size)
        steps += BACKENDS[recipe.runtime].steps(recipe)
        if recipe.fallback or recipe.tempered:
            first = replace(recipe.first_stage().numerics(), threads=len(self.hardware.cores))
            rule = Step(cascades.fit_rule, (recipe.escalation, recipe.fallback))
            steps.append(Step(cascades.score, (self.settings(first, True),)))
            steps.append(rule if recipe.fallback else Step(cascades.temper))
        return steps

    def _run(self, step: Step, source: Path, folder: Path, fallback: Path | None) -> None:
        with new_folder(folder) as target:
            for name in (INTERFACE_FILE, TOKENIZER_FILE):
                if (source / name).exists():
                    shutil.copyfile(source / name, target / name)
            checkpoint = folder.with_suffix(".checkpoint")
            build = Build(source, target, self.bundle, self.hardware, checkpoint, fallback)
            step.function(build, *step.settings)
