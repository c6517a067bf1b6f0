"""Runs a recipe's steps, each cached under a hash of the workload and the steps before it."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from autotune.backends import BACKENDS
from autotune.backends.base import Build, Step
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.runtime.manifest import INTERFACE_FILE, TOKENIZER_FILE, Settings
from autotune.storage import digest, new_folder
from autotune.workload.bundle import Bundle

# Calls larger than the tuned batch are split into batches of about this many bytes or rows.
BULK_BYTES, BULK_ROWS, BULK_TEXTS = 5_000_000, 1024, 32


@dataclass(frozen=True)
class Builder:
    bundle: Bundle
    hardware: Hardware

    def folders(self, recipe: Recipe) -> list[Path]:
        """Where each step's result is or will be, beside the bundle."""
        key = digest(self.bundle.folder.name, self.hardware.describe())
        folders = []
        for step in _steps(recipe):
            key = digest(key, str(step))
            folders.append(self.bundle.folder.parent / f"build-{key}")
        return folders

    def artifact(self, recipe: Recipe) -> Path:
        return [self.bundle.original, *self.folders(recipe)][-1]

    def unbuilt(self, recipe: Recipe) -> list[Path]:
        """The steps after the last one that is cached."""
        folders = self.folders(recipe)
        built = [at + 1 for at, folder in enumerate(folders) if folder.exists()]
        return folders[max(built, default=0) :]

    def build(self, recipe: Recipe) -> None:
        folders = self.folders(recipe)
        sources = [self.bundle.original, *folders]
        unbuilt = self.unbuilt(recipe)
        for step, source, folder in zip(_steps(recipe), sources, folders, strict=False):
            if folder in unbuilt:
                with FileLock(folder.with_suffix(".lock")):
                    if not folder.exists():
                        self._run(step, source, folder)

    def settings(self, recipe: Recipe, tuned_batches: bool = False) -> Settings:
        """With `tuned_batches`, the recipe's batch size is the best one for large calls too."""
        row_bytes = self.bundle.facts.row_bytes
        bulk = min(BULK_ROWS, BULK_BYTES // row_bytes) if row_bytes else BULK_TEXTS
        exact = tuned_batches or recipe.depends_on_batch
        return Settings(
            runtime=recipe.runtime,
            device=self.hardware.target,
            precision=recipe.precision,
            fusion=bool(recipe.fusion),
            batch_size=recipe.batch_size,
            max_batch_size=recipe.batch_size if exact else max(bulk, recipe.batch_size),
            threads=recipe.threads,
            streams=recipe.streams or 1,
            needs_vnni=recipe.quantization != "none" and self.hardware.vnni,
        )

    def _run(self, step: Step, source: Path, folder: Path) -> None:
        with new_folder(folder) as target:
            for name in (INTERFACE_FILE, TOKENIZER_FILE):
                if (source / name).exists():
                    shutil.copyfile(source / name, target / name)
            step.function(Build(source, target, self.bundle, self.hardware), *step.settings)


def _steps(recipe: Recipe) -> list[Step]:
    # Pruning comes first: it needs the module, and int8 ranges must be those of what is left.
    pruning = [Step(prune, (recipe.pruning,))] if recipe.pruning else []
    return [*pruning, *BACKENDS[recipe.runtime].steps(recipe)]


def prune(build: Build, ratio: float) -> None:
    from autotune.backends import modules
    from autotune.compress import prune as pruning
    from autotune.runtime.torch_engine import to_tensors

    calibration = [to_tensors(feed) for feed in build.bundle.calibration_feeds(batch_size=8)]
    module = modules.load_module(build.source)
    modules.save_eager(pruning.prune(module, ratio, modules.example(build), calibration), build)
