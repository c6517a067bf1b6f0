"""Runs a recipe's steps, each cached under a hash of the workload and the steps before it."""

import ctypes
import importlib
import math
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock

from autotune.backends import BACKENDS, cascades, cuts, parts
from autotune.backends.base import Build, Step
from autotune.compress import CUTS_FILE
from autotune.host.hardware import Hardware
from autotune.recipe import Recipe
from autotune.runtime.manifest import INTERFACE_FILE, Settings
from autotune.state import State
from autotune.storage import digest, new_folder
from autotune.workload.bundle import SEARCH_ROWS, Bundle

# Calls larger than the tuned batch are split into batches of about this many bytes or rows.
BULK_BYTES, BULK_ROWS, BULK_TEXTS = 5_000_000, 1024, 32
KEPT_FREE_BYTES = 500_000_000
LEGACY_FORMAT = 1
LEAST_UNSEEN_SHARE = 0.75  # of the ranking rows; the others flatter an heir, though not at the gate
_SLOW_IMPORTS = (
    "autotune.compress.prune",
    "torch._dynamo",
    "torch._functorch.partitioners",
    "torch.onnx._internal.exporter._compat",
    "onnxscript.function_libs.torch_lib.ops",
)


def cpu_seconds() -> float:
    """Of this process, and of the compilers that it has run."""
    return sum(os.times()[:4])


def reuse_memory() -> None:
    """glibc maps each large tensor afresh, and touching new pages can take half of a build."""
    mallopt, most_mappings, trim_threshold = ctypes.CDLL(None).mallopt, -4, -1
    mallopt(most_mappings, 0)
    mallopt(trim_threshold, KEPT_FREE_BYTES)


@dataclass(frozen=True)
class Builder:
    bundle: Bundle
    hardware: Hardware
    prunes_by_size: bool = False  # and not by time

    def folders(self, recipe: Recipe) -> list[Path]:
        """Where each step's result is or will be: beside the bundle, or with the study's state."""
        return list(self._folders(recipe))

    @cached_property
    def _folders(self) -> Callable[[Recipe], list[Path]]:
        """Remembered, since a planner with many workers looks through the whole space."""
        first = digest(self.bundle.folder.name, self.hardware.describe())

        @cache
        def after(key: str, step: str, recovers: bool) -> tuple[str, Path]:
            key = digest(key, step)
            parent = self._recovered if recovers else self.bundle.folder.parent
            return key, parent / f"build-{key}"

        @cache
        def chain(recipe: Recipe) -> list[Path]:
            key, folders = first, []
            for step in self.steps(recipe):
                key, folder = after(key, str(step), bool(step.recovery_s))
                folders.append(folder)
            return folders

        return chain

    @property
    def _recovered(self) -> Path:
        return State(self.bundle.folder.parent.parent).recovered

    def legacy(self, recipe: Recipe) -> Path:
        """What its cuts and recovery leave for a later version of this model."""
        facts = self.bundle.facts
        return self._legacy(recipe, facts.source, facts.rows["search"])

    def inheritance(self, recipe: Recipe, source: str) -> Path | None:
        """The legacy of the model of that hash, if it learnt from few of today's ranking rows.

        A search trains on the rows that it does not rank on, and their count follows its budget.
        """
        fewest = math.ceil(LEAST_UNSEEN_SHARE * self.bundle.facts.rows["search"])
        found = (self._legacy(recipe, source, rows) for rows in range(fewest, SEARCH_ROWS.stop))
        return next(filter(Path.exists, found), None)

    def bequeath_cuts(self, recipe: Recipe) -> None:
        """Of a winner that no recovery has left a legacy of, before the cache drops them."""
        if recipe.pruning and not recipe.recovery:
            cuts_file = self._eager(recipe) / CUTS_FILE
            if cuts_file.exists():
                with new_folder(self.legacy(recipe)) as folder:
                    shutil.copy(cuts_file, folder)

    def _legacy(self, recipe: Recipe, source: str, search_rows: int) -> Path:
        """Under other training rows it has another name, since it might have seen this holdout."""
        facts, cut = self.bundle.facts, repr(Recipe().with_cuts_of(recipe))
        # An older bundle does not name its rows.
        rows = digest(facts.unheld_keys or facts.source, search_rows)
        key = digest(source, rows, self.prunes_by_size, cut)
        return self._recovered / f"legacy-{LEGACY_FORMAT}-{key}"

    def __reduce__(self) -> tuple[type["Builder"], tuple[Bundle, Hardware, bool]]:
        return Builder, (self.bundle, self.hardware, self.prunes_by_size)

    def artifact(self, recipe: Recipe) -> Path:
        return [self.bundle.original, *self.folders(recipe)][-1]

    def unbuilt(self, recipe: Recipe) -> list[Path]:
        """The steps after the last one that is cached."""
        folders = self.folders(recipe)
        built = [at + 1 for at, folder in enumerate(folders) if folder.exists()]
        return folders[max(built, default=0) :]

    def makes(self, recipe: Recipe) -> list[Path]:
        """What building it would add."""
        unbuilt = self.unbuilt(recipe)
        second = self.unbuilt(recipe.fallback) if unbuilt and recipe.fallback else []
        kept = self._outline(recipe) + ([self.legacy(recipe)] if recipe.recovery else [])
        return unbuilt + second + (kept if unbuilt else [])

    def needs(self, recipe: Recipe) -> list[Path]:
        """What building and serving it could read, beside the bundle."""
        if not self.unbuilt(recipe):
            return self.folders(recipe)[-1:]
        second = self.needs(recipe.fallback) if recipe.fallback else []
        inherited = [self._recovered / recipe.inherited] if recipe.inherited else []
        graphs = self._unpruned(recipe) + self._outline(recipe)
        return inherited + graphs + self.folders(recipe) + second

    def scores(self, recipe: Recipe) -> Path | None:
        """Where its scores of the search rows are kept for cascades, once it is built."""
        if self.unbuilt(recipe):
            return None
        artifact, rows = self.artifact(recipe), self.bundle.facts.rows["search"]
        built_at = int((artifact / INTERFACE_FILE).stat().st_mtime)  # a cut may come out otherwise
        key = digest(self.bundle.folder.name, artifact.name, built_at, recipe.numerics(), rows)
        return self.bundle.folder.with_name(f"scores-{key}")

    def replayed_scores(self, recipe: Recipe) -> np.ndarray | None:
        """Of a recipe with a rule, from those of its stages."""
        if not (recipe.fallback or recipe.tempered):
            return None
        *_, scored, artifact = self.folders(recipe)
        stages = [scored, *([self.scores(recipe.fallback)] if recipe.fallback else [])]
        return cascades.replayed(artifact, stages, self.bundle.facts.rows["search"])

    def steps_left(self, recipe: Recipe) -> list[Step]:
        steps = self.steps(recipe)
        return steps[len(steps) - len(self.unbuilt(recipe)) :]

    def recovery_left_s(self, recipe: Recipe) -> int:
        return sum(step.recovery_s for step in self.steps_left(recipe))

    def build(self, recipe: Recipe) -> dict[str, float]:
        """Returns the seconds of each step that ran: at most its CPU time, which no pause adds to."""
        folders, unbuilt = self.folders(recipe), self.unbuilt(recipe)
        sources = [self.bundle.original, *folders]
        steps_s: dict[str, float] = {}
        for step, source, folder in zip(self.steps(recipe), sources, folders, strict=False):
            if folder not in unbuilt:
                continue
            if recipe.fallback and folder == folders[-1]:  # late, as another trial may build it
                steps_s = self.build(recipe.fallback) | steps_s
            with FileLock(self.bundle.folder.with_name(f"{folder.name}.lock")):
                if not folder.exists():
                    before_s, started = cpu_seconds(), time.monotonic()
                    self._run(recipe, step, source, folder)
                    steps_s[step.name] = min(cpu_seconds() - before_s, time.monotonic() - started)
        return steps_s

    def import_libraries(self) -> None:
        """Those that most builds need, and the model's own."""
        if self.bundle.facts.form != "onnx":
            from autotune.backends import modules

            for name in _SLOW_IMPORTS:
                importlib.import_module(name)
            modules.load_module(self.bundle.original)

    def settings(self, recipe: Recipe, tuned_batches: bool = False) -> Settings:
        """With `tuned_batches`, the recipe's batch size is the best one for large calls too."""
        row_bytes = self.bundle.facts.row_bytes
        bulk = min(BULK_ROWS, BULK_BYTES // row_bytes) if row_bytes else BULK_TEXTS
        exact = tuned_batches or recipe.depends_on_batch or "tensorrt" in recipe.options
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
            options=recipe.options,
        )

    def _cuts(self, recipe: Recipe) -> list[Step]:
        return cuts.steps(recipe, self.bundle.facts, self.prunes_by_size)

    def _eager(self, recipe: Recipe) -> Path:
        return [self.bundle.original, *self.folders(recipe)][len(self._cuts(recipe))]

    def _refits(self, recipe: Recipe) -> bool:
        return any(step.refits for step in self.steps(recipe))

    def _unpruned(self, recipe: Recipe) -> list[Path]:
        if not (recipe.pruning or recipe.recovery) or not self._refits(recipe):
            return []
        whole = replace(recipe.uncut(), downsampling=recipe.downsampling)
        return [self.folders(whole)[len(self._cuts(whole))]]

    def _outline(self, recipe: Recipe) -> list[Path]:
        """The way of downsampling depends on the weights, so such a graph is not shared."""
        structure = self.bundle.facts.structure
        if not structure or recipe.downsampling or not self._refits(recipe):
            return []
        return [self.bundle.folder.with_name(f"outline-{recipe.runtime}-{structure}")]

    def steps(self, recipe: Recipe) -> list[Step]:
        # Cuts come first: they need the module, and int8 ranges must be those of what is left.
        converting = BACKENDS[recipe.runtime].steps(recipe)
        steps = self._cuts(recipe)
        steps += parts.steps(converting) if "parts" in recipe.options else converting
        if recipe.fallback or recipe.tempered:
            first = replace(recipe.first_stage().numerics(), threads=len(self.hardware.cores))
            rule = Step(cascades.fit_rule, (recipe.escalation, recipe.fallback))
            steps.append(Step(cascades.score, (self.settings(first, True),)))
            steps.append(rule if recipe.fallback else Step(cascades.temper))
        return steps

    def _run(self, recipe: Recipe, step: Step, source: Path, folder: Path) -> None:
        with new_folder(folder) as target:
            build = Build(
                source,
                target,
                self.bundle,
                self.hardware,
                checkpoint=folder.with_suffix(".checkpoint"),
                eager=self._eager(recipe),
                legacy=self.legacy(recipe),
                fallback=self.artifact(recipe.fallback) if recipe.fallback else None,
                scores=self.scores(recipe.first_stage()),
                unpruned=next(iter(self._unpruned(recipe)), None),
                outline=next(iter(self._outline(recipe)), None),
            )
            build.copy_shared_files()
            step.function(build, *step.settings)
