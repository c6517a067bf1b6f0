"""Build, time and score one recipe. Needs no Ray, Optuna or MLflow."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from autotune.backends.cascades import keep_scores, kept_scores
from autotune.bench import GRACE_S, PATIENCE, Bench
from autotune.host import lock
from autotune.host.sandbox import FailureKind, Sandbox, SandboxError
from autotune.measure import doubt
from autotune.measure.quality import Quality, assess, most_kept
from autotune.measure.server import ATTEMPTS, Measurement, Server
from autotune.measure.timing import CALLS_FOR_P95, CALLS_FOR_P99, Stint
from autotune.recipe import Recipe
from autotune.storage import compressed_mb, folder_mb
from autotune.workload.metrics import Outputs, all_finite

WARM_UP_S = 0.5
BRIEF_WARM_UP_S = 0.1  # for ONNX Runtime on the CPU, which prepares no kernel for a new shape
STINT = Stint(1.0, CALLS_FOR_P95, max_seconds=2.0)
STINT_FOR_P99 = Stint(1.0, CALLS_FOR_P99, max_seconds=5.0)
CLEARLY_SLOWER, NO_SMALLER = 1.3, 0.9  # than a rival
STOPPED = "not scored, since an exact variant is faster and no larger"
SAMPLE_ROWS, QUICK_S = (64, 256), 1.0  # scoring that is quicker than this takes all rows at once
RELOAD_SHARE = 0.2  # of the scoring, which streams save on two cores
BULK_CALL_TEXTS = 256  # sorted by their length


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
    compressed_mb: float | None = None  # of a sparse artifact
    steps_s: dict[str, float] = field(default_factory=dict)  # the build's, by step
    timing_s: float = 0.0
    scoring_s: float = 0.0
    scored_rows: int = 0  # none where its quality was known

    @property
    def stopped(self) -> bool:
        return not self.quality and not self.failure

    def figures(self) -> dict[str, float]:
        found: dict[str, float] = {}
        if self.measurement:
            found |= self.measurement.figures()
            found |= {"artifact_mb": self.artifact_mb, "build_cpu_s": self.build_s}
            found |= {"compressed_mb": self.compressed_mb} if self.compressed_mb else {}
        if quality := self.quality:
            found |= {
                "accuracy": quality.score,
                "accuracy_kept": quality.kept,
                "drift": quality.drift,
            }
            found |= {"scored_rows": self.scored_rows} if self.scored_rows else {}
        return found | {"duration_s": self.duration_s}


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
class Shortcuts:
    """What earlier trials let this one skip."""

    known: Quality | None = None  # of a recipe that computes the same
    rivals: tuple[Measurement, ...] = ()  # of exact variants, which no accuracy can outdo
    hopeless_kept: float = -math.inf
    outrun_ms: float = math.inf  # a row; a slower variant is not worth scoring on every row
    relatives: tuple[Recipe, ...] = ()  # scored ones that it may turn out to equal

    def is_beaten(self, found: Measurement) -> bool:
        return any(
            found.timing.ms_per_row > CLEARLY_SLOWER * rival.timing.ms_per_row
            and found.memory_mb > NO_SMALLER * rival.memory_mb
            for rival in self.rivals
        )


def run_trial(bench: Bench, recipe: Recipe, shortcuts: Shortcuts | None = None) -> Result:
    started, shortcuts = time.monotonic(), shortcuts or Shortcuts()
    result = Result(recipe)
    try:
        build_s, steps_s = bench.build(recipe)
        artifact_mb = folder_mb(bench.builder.artifact(recipe))
        result = replace(result, artifact_mb=artifact_mb, build_s=build_s, steps_s=steps_s)
        if recipe.sparsity:
            result = replace(result, compressed_mb=compressed_mb(bench.builder.artifact(recipe)))
        # Scoring holds the host too: it uses every core, and spinning threads share badly.
        with bench.serve(recipe) as server, lock.exclusive(bench.confines.deadline):
            locked = time.monotonic()
            measurement = _measure(bench, server, recipe)
            result = replace(result, measurement=measurement, timing_s=time.monotonic() - locked)
            if shortcuts.known:
                result = replace(result, quality=shortcuts.known)
            elif not shortcuts.is_beaten(measurement):
                quality, rows = _score(bench, server, recipe, measurement, shortcuts)
                scoring_s = time.monotonic() - locked - result.timing_s
                result = replace(result, quality=quality, scored_rows=rows, scoring_s=scoring_s)
    except SandboxError as error:
        step = next((folder.name for folder in bench.builder.unbuilt(recipe)), None)
        timeout_s = bench.confines.timeout_s if error.kind == "timeout" else None
        result = replace(result, failure=Failure(error.kind, str(error), step, timeout_s))
    return replace(result, duration_s=time.monotonic() - started)


def _measure(bench: Bench, server: Sandbox, recipe: Recipe) -> Measurement:
    stint = STINT_FOR_P99 if bench.needs_p99 else STINT
    call_s = server.ask(Server.time, Stint(0))[0] / 1000
    expected_s = 3 * WARM_UP_S + ATTEMPTS * (stint.max_seconds + PATIENCE * call_s)
    # The cores' pace says nothing of a GPU's.
    cores, timeout_s = [] if bench.confines.gpu else bench.confines.cores, expected_s + GRACE_S
    warm_up_s = BRIEF_WARM_UP_S if cores and recipe.runtime == "onnxruntime" else WARM_UP_S
    measurement = server.ask(Server.measure, warm_up_s, stint, cores, timeout_s=timeout_s)
    limit_mb = bench.builder.hardware.gpu_memory_mb
    if bench.confines.gpu and limit_mb and measurement.gpu_memory_mb > limit_mb:
        raise SandboxError("memory", f"uses over {limit_mb:.0f} MB of GPU memory")
    return measurement


def _score(
    bench: Bench, server: Sandbox, recipe: Recipe, measurement: Measurement, shortcuts: Shortcuts
) -> tuple[Quality, int]:
    """On growing samples, until more rows would change nothing. Also gives how many it took."""
    bundle, hopeless_kept = bench.builder.bundle, shortcuts.hopeless_kept
    rows, scoring, count = bundle.search, bundle.facts.scoring, bundle.facts.rows["search"]
    if recipe.numerics() == Recipe():  # the references are its outputs
        return server.call(assess, scoring, rows, rows.truth().reference), count
    if (scores := bench.builder.replayed_scores(recipe)) is not None:
        return server.call(assess, scoring, rows, {scoring.output: scores}), count
    relatives = [kept_scores(bench.builder.scores(each)) for each in shortcuts.relatives]
    runner, truth = _Runner(bench, server, recipe, measurement), rows.truth()
    outrun = measurement.timing.ms_per_row > shortcuts.outrun_ms
    # A cut's rule is fitted on all of its scores, and another order would give rows other batch mates.
    by_doubt = bundle.facts.can_cascade and not (recipe.is_cut or recipe.fallback or outrun)
    by_doubt &= recipe.numerics().batch_size == 1
    by_doubt &= scoring.for_rows(truth).metric in doubt.BY_DECISIONS
    for stop, outputs in runner.growing_samples():
        if (scores := _twins_scores(relatives, outputs[scoring.output])) is not None:
            quality = server.call(assess, scoring, rows, outputs := {scoring.output: scores})
            break
        sample = (scoring, rows, outputs)
        # A metric of the user's may refuse a small sample, such as one of a single class.
        with suppress(SandboxError) if stop < count else nullcontext():
            quality = server.call(assess, *sample)
            if stop == count or ((quality.exact or outrun) and stop >= SAMPLE_ROWS[-1]):
                break
            if quality.kept < hopeless_kept and server.call(most_kept, *sample) < hopeless_kept:
                break
        if by_doubt and not quality.exact and quality.kept >= hopeless_kept:
            known = truth.reference[scoring.output], outputs[scoring.output]
            scores, stop = doubt.unsure_first(scoring, *known, runner.scores)
            quality = server.call(assess, scoring, rows, outputs := {scoring.output: scores})
            break
    if bundle.facts.can_cascade and recipe == recipe.first_stage():
        if quality.exact and stop < count:
            outputs = truth.reference
        if len(outputs[scoring.output]) == count and (folder := bench.builder.scores(recipe)):
            keep_scores(folder, outputs[scoring.output])
    return quality, stop


class _Runner:
    """Runs search rows. The first go to the model as it was timed."""

    def __init__(
        self, bench: Bench, server: Sandbox, recipe: Recipe, measurement: Measurement
    ) -> None:
        self._bench, self._server, self._rows = bench, server, bench.builder.bundle.search
        self._call_rows, self._calls = bench.rows_per_scored_call(recipe), 0
        self._expected_s = expected_s = len(self._rows) / measurement.timing.rows_per_s
        if expected_s > bench.confines.timeout_s:
            raise SandboxError("timeout", f"too slow: scoring it would take {expected_s:.0f} s")
        worth_reloading = measurement.cold_start_ms / 1000 < RELOAD_SHARE * expected_s
        self._bulk = bench.bulk_loader(recipe) if worth_reloading else None

    def growing_samples(self) -> Iterator[tuple[int, Outputs]]:
        """The count and the outputs of ever more rows."""
        count, step = len(self._rows), self._call_rows
        looks = {step * -(-size // step) for size in SAMPLE_ROWS if self._expected_s > QUICK_S}
        pieces: list[Outputs] = []
        for start, stop in pairwise([0, *sorted(size for size in looks if size < count), count]):
            pieces.append(self._outputs(range(start, stop)))
            yield stop, {name: np.concatenate([e[name] for e in pieces]) for name in pieces[0]}

    def scores(self, span: Sequence[int]) -> np.ndarray:
        [found] = self._outputs(span).values()
        return found

    def _outputs(self, span: Sequence[int]) -> Outputs:
        bench, ask = self._bench, self._server.ask
        timeout_s = PATIENCE * self._expected_s + GRACE_S
        if self._bulk and self._calls == 1:
            ask(Server.reload, self._bulk, bench.confines.cores, timeout_s=timeout_s)
            is_text = bench.builder.bundle.interface.text
            self._call_rows = BULK_CALL_TEXTS if is_text else SAMPLE_ROWS[0]
        self._calls += 1
        outputs = ask(Server.outputs, self._rows, self._call_rows, span, timeout_s=timeout_s)
        if not all_finite(outputs):
            raise SandboxError("error", "its outputs hold NaN or infinity")
        return outputs


def _twins_scores(known: Iterable[np.ndarray | None], first: np.ndarray) -> np.ndarray | None:
    """Those of all rows, from a relative that gave the same bits for these first ones."""
    return next(
        (e for e in known if e is not None and np.array_equal(e[: len(first)], first)), None
    )
