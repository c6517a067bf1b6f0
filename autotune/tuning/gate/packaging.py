"""Packages a variant, and checks the package as a user would load it."""

import contextlib
import json
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from autotune.backends import BACKENDS
from autotune.bench import Bench
from autotune.measure.server import Server
from autotune.recipe import Recipe
from autotune.runtime.pickles import ENVIRONMENT_FILE
from autotune.tracking.package import load_package, save_package
from autotune.workload.metrics import Outputs, all_finite, row_errors, spread

# The builds saw calls of one and three rows, of ordinary lengths.
CALL_SIZES = (1, 5, 100)
REPRODUCTION_ERROR = 1e-3


def package(bench: Bench, recipe: Recipe, path: Path) -> None:
    artifact = bench.builder.artifact(recipe)
    # An eager module, a part's host and the user's functions each say what they import.
    environments = [json.loads(file.read_text()) for file in artifact.rglob(ENVIRONMENT_FILE)]
    packages = [name for each in environments for name in each["packages"]]
    packages.append(BACKENDS[recipe.runtime].package())
    save_package(path, artifact, bench.settings(recipe), packages, bench.builder.bundle.transform)


def package_fault(
    bench: Bench, recipe: Recipe, path: Path, error_limits: dict[str, float]
) -> str | None:
    probes = bench.builder.bundle.probes
    reference = probes.truth().reference
    with contextlib.ExitStack() as stack:
        elsewhere = stack.enter_context(tempfile.TemporaryDirectory())
        servers = [
            stack.enter_context(bench.serve(recipe)),
            stack.enter_context(bench.serve(recipe, partial(_load_in, elsewhere, path))),
        ]
        for size in CALL_SIZES:
            tried, packaged = (server.ask(Server.outputs, probes, size) for server in servers)
            if not all_finite(packaged):
                return f"its package gives NaN or infinity on calls of {size} rows"
            exact = {name: REPRODUCTION_ERROR * spread(each) for name, each in reference.items()}
            if not _within(packaged, tried, exact):
                return "its package does not reproduce the trial's outputs"
            if not _within(packaged, reference, error_limits):
                return f"it departs from the original on calls of {size} rows or on odd lengths"
    return None


def _within(outputs: Outputs, expected: Outputs, limits: dict[str, float]) -> bool:
    return all(
        outputs[name].shape == expected[name].shape
        and np.all(row_errors(outputs[name], expected[name]) <= limit)
        for name, limit in limits.items()
    )


def _load_in(folder: str, path: Path) -> Any:
    os.chdir(folder)  # away from the user's files, which a serving host will not have
    return load_package(path)
