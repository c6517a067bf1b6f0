"""Trials as Ray tasks."""

import os
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autotune.errors import summarise
from autotune.host.lock import OutOfTime
from autotune.recipe import Recipe
from autotune.trial import Bench, Failure, Result, Shortcuts, run_trial


def _work(home: str, bench: Bench, recipe: Recipe, shortcuts: Shortcuts) -> Result | None:
    os.environ["HOME"] = home  # Ray runs under a private one; models may need the user's
    try:
        return run_trial(bench, recipe, shortcuts)
    except OutOfTime:
        return None


class Pool:
    def __init__(self) -> None:
        # This node alone: it has the bundle, and its hardware is the one being tuned for.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._task = ray.remote(_work).options(num_cpus=1, max_retries=0, scheduling_strategy=here)
        self._running: dict[Any, Recipe] = {}

    @property
    def running(self) -> list[Recipe]:
        return list(self._running.values())

    def submit(self, bench: Bench, recipe: Recipe, shortcuts: Shortcuts) -> None:
        self._running[self._task.remote(str(Path.home()), bench, recipe, shortcuts)] = recipe

    def collect(self, timeout_s: float) -> Result | None:
        """The next trial to end, if one does in time."""
        ready, _ = ray.wait(list(self._running), timeout=timeout_s)
        if not ready:
            return None
        recipe = self._running.pop(ready[0])
        try:
            result: Result | None = ray.get(ready[0])
        except ray.exceptions.WorkerCrashedError as error:
            return Result(recipe, failure=Failure("crash", summarise(error)))
        return result
