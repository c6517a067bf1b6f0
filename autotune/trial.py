"""Build, time and score one recipe. Needs no Ray, Optuna or MLflow."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from autotune.backends.builder import Builder
from autotune.host import lock
from autotune.host.sandbox import Confines, FailureKind, Sandbox, SandboxError
from autotune.measure.server import ATTEMPTS, Measurement, Server
from autotune.measure.timing import CALLS_FOR_P95, CALLS_FOR_P99, Stint
from autotune.recipe import Recipe
from autotune.runtime.manifest import Settings
from autotune.runtime.predictor import Predictor
from autotune.storage import folder_mb
from autotune.workload.bundle import Part
from autotune.workload.metrics import (
    Outputs,
    Scoring,
    all_finite,
    confidence_changes,
    drift,
    equal_within_tolerance,
)

WARM_UP_S = 0.5
STINT = Stint(1.0, CALLS_FOR_P95, max_seconds=2.0)
STINT_FOR_P99 = Stint(1.0, CALLS_FOR_P99, max_seconds=5.0)
# A call that takes this many times longer than expected, plus the grace, is taken to hang.
PATIENCE, GRACE_S = 5, 10.0
LOAD_S, LOADED_MB_PER_S = 60, 5  # a slower load is taken to hang too


@dataclass(frozen=True)
class Quality:
    score: float
    kept: float  # the share of the original's score
    drift: float  # see metrics.drift
    exact: bool  # equal to the original within float tolerance
    # For class scores: the expected loss that is left once the least sure 0%, 1%, 2%... of the
    # rows get the original's answer.
    regrets: tuple[float, ...] = ()
    confidence_shift: float = 0.0  # the mean change in the probability of the original's class

    def regret(self, escalation: float = 0.0) -> float:
        return self.regrets[min(round(100 * escalation), 99)] if self.regrets else 0.0


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    cause: str
    step: str | None = None  # the build step that failed, which other recipes may share
    timeout_s: float | None = None  # the limit that a timeout ran under


@dataclass(frozen=True)
class Result:
    recipe: Recipe
    measurement: Measurement | None = None
    quality: Quality | None = None
    failure: Failure | None = None
    artifact_mb: float = 0.0
    build_s: float = 0.0
    duration_s: float = 0.0


@dataclass(frozen=True)
class Scored:
    """A result that did not fail."""

    recipe: Recipe
    measurement: Measurement
    quality: Quality


def scored(results: Iterable[Result]) -> list[Scored]:
    return [
        Scored(each.recipe, each.measurement, each.quality)
        for each in results
        if each.measurement and each.quality
    ]


@dataclass(frozen=True)
class Bench:
    """Where and how the recipes of one search are tried."""

    builder: Builder
    confines: Confines
    request_rows: int | None = None  # of one call; None: the recipe's batch size
    tuned_batches: bool = False
    needs_p99: bool = False

    def rows_per_call(self, recipe: Recipe) -> int:
        return self.request_rows or recipe.batch_size

    def settings(self, recipe: Recipe) -> Settings:
        return self.builder.settings(recipe, self.tuned_batches)

    def build(self, recipe: Recipe) -> float:
        """Returns the CPU seconds that it took, in which pauses for others do not count."""
        if not self.builder.unbuilt(recipe):
            return 0.0
        recovery_s, trainer = self.builder.recovery_left_s(recipe), self.builder.hardware.trainer
        gpu = trainer.uuid if recovery_s and trainer else self.confines.gpu
        timeout_s = self.confines.timeout_s + recovery_s
        with Sandbox(replace(self.confines, timeout_s=timeout_s, gpu=gpu)) as sandbox:
            sandbox.call(self.builder.build, recipe)
            return sandbox.call(time.process_time)

    def loader(self, recipe: Recipe) -> Callable[[], Predictor]:
        return partial(Predictor, self.builder.artifact(recipe), self.settings(recipe))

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
        with Sandbox(replace(self.confines, cores=cores, threads=None)) as sandbox:
            sandbox.host(Server, load, timed or bundle.search, rows, timeout_s=timeout_s)
            yield sandbox


def run_trial(bench: Bench, recipe: Recipe, known: Quality | None = None) -> Result:
    """With the `known` quality of a recipe that computes the same, only time it."""
    started = time.monotonic()
    result = Result(recipe)
    try:
        build_s = bench.build(recipe)
        artifact_mb = folder_mb(bench.builder.artifact(recipe))
        result = replace(result, artifact_mb=artifact_mb, build_s=build_s)
        # Scoring holds the host too: it uses every core, and spinning threads share badly.
        with bench.serve(recipe) as server, lock.exclusive(bench.confines.deadline):
            measurement = _measure(bench, server)
            result = replace(result, measurement=measurement)
            if recipe.numerics() == Recipe() and not known:  # the references are its outputs
                rows = bench.builder.bundle.search
                scoring = bench.builder.bundle.facts.scoring
                known = server.call(_quality, scoring, rows, rows.truth().reference)
            result = replace(result, quality=known or _score(bench, server, measurement))
    except SandboxError as error:
        step = next((folder.name for folder in bench.builder.unbuilt(recipe)), None)
        timeout_s = bench.confines.timeout_s if error.kind == "timeout" else None
        result = replace(result, failure=Failure(error.kind, str(error), step, timeout_s))
    return replace(result, duration_s=time.monotonic() - started)


def _measure(bench: Bench, server: Sandbox) -> Measurement:
    stint = STINT_FOR_P99 if bench.needs_p99 else STINT
    call_s = server.ask(Server.time, Stint(0))[0] / 1000
    expected_s = 3 * WARM_UP_S + ATTEMPTS * (stint.max_seconds + PATIENCE * call_s)
    measurement = server.ask(Server.measure, WARM_UP_S, stint, timeout_s=expected_s + GRACE_S)
    limit_mb = bench.builder.hardware.gpu_memory_mb
    if bench.confines.gpu and limit_mb and measurement.gpu_memory_mb > limit_mb:
        raise SandboxError("memory", f"uses over {limit_mb:.0f} MB of GPU memory")
    return measurement


def _score(bench: Bench, server: Sandbox, measurement: Measurement) -> Quality:
    bundle = bench.builder.bundle
    expected_s = bundle.facts.rows["search"] / measurement.timing.rows_per_s
    if expected_s > bench.confines.timeout_s:
        raise SandboxError("timeout", f"too slow: scoring it would take {expected_s:.0f} s")
    outputs = server.ask(Server.outputs, bundle.search, timeout_s=PATIENCE * expected_s + GRACE_S)
    if not all_finite(outputs):
        raise SandboxError("error", "its outputs hold NaN or infinity")
    return server.call(_quality, bundle.facts.scoring, bundle.search, outputs)


def _quality(scoring: Scoring, rows: Part, outputs: Outputs) -> Quality:
    truth, regrets, shift = rows.truth(), [], 0.0
    if scoring.task == "classes":
        pair = outputs[scoring.output], truth.reference[scoring.output]
        shift = float(confidence_changes(*map(scoring.probabilities, pair)).mean())
        costs = scoring.regrets(*pair)
        regrets = [float(costs[len(costs) * at // 100 :].sum() / len(costs)) for at in range(100)]
    scoring = scoring.for_rows(truth)
    score, original = scoring.score(outputs, truth), scoring.score(truth.reference, truth)
    return Quality(
        score,
        kept=score / original if original > 0 else float(score >= original),
        drift=drift(outputs, truth.reference),
        exact=equal_within_tolerance(outputs, truth.reference),
        regrets=tuple(regrets),
        confidence_shift=shift,
    )
