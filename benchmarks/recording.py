"""Real trials of three models, kept on disk for the benchmarks that read them."""

import multiprocessing
import pickle
import shutil
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pandas as pd

from autotune.backends.builder import Builder
from autotune.bench import Bench
from autotune.config import Config
from autotune.host.hardware import detect_hardware
from autotune.host.sandbox import Confines, Sandbox
from autotune.measure.profile import Profile
from autotune.measure.server import Measurement
from autotune.measure.timing import Stint, Timing
from autotune.measure.turns import take_turns
from autotune.recipe import Recipe
from autotune.trial import Result, Shortcuts, run_trial, scored
from autotune.tuning.loader import Loader
from autotune.workload.bundle import Bundle
from benchmarks.workloads import WORKLOADS

MODELS = {"distilbert": "DistilBERT", "resnet18": "ResNet-18", "letters": "Letters MLP"}
PREPARED_FOR_S, TIMEOUT_S, PROFILE_S, LETTERS_TRAINED_ON = 90, 600, 1, 16_000
TURNS = Stint(1.0)
TOO_SLOW, QUICK_MS = 4, 10


def configure(name: str, data: Path, work: Path) -> Config:
    if name != "letters":
        workload = WORKLOADS[name]
        [file] = (data / workload.folder).glob("labelled.?sv")
        return Config(name=name, model=workload.model, data=str(file))
    table = pd.read_csv(data / "letters/letters.csv")
    table[:LETTERS_TRAINED_ON].to_csv(work / "training.csv", index=False)
    table[LETTERS_TRAINED_ON:].to_csv(work / "rows.csv", index=False)
    code = shutil.copy(Path(__file__).with_name("letters.py"), work)
    return Config(name=name, model=f"{code}:model", data=str(work / "rows.csv"), label="letter")


def _slowed(found: Measurement) -> Measurement:
    timing = replace(found.timing, mean_ms=TOO_SLOW * found.timing.mean_ms + QUICK_MS)
    return replace(found, timing=timing, memory_mb=0)


class Recording:
    def __init__(self, name: str, data: Path, work: Path) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self.config, hardware = configure(name, data, work), detect_hardware(may_use_gpu=False)
        confines = Confines(hardware.cores, timeout_s=TIMEOUT_S, log=work / "log")
        with Sandbox(confines) as sandbox:
            sandbox.host(Loader, self.config, None, "cpu", work / "cache", PREPARED_FOR_S)
            bundle = Bundle(sandbox.ask(Loader.folder))
            self.profile: Profile = sandbox.ask(Loader.profile, PROFILE_S, work / "trace.json")
        self.bench = Bench(Builder(bundle, hardware), replace(confines, threads=1), request_rows=1)
        self._file = work / "trials.pickle"
        self.results: dict[Recipe, Result] = {}
        if self._file.exists():
            self.results = pickle.loads(self._file.read_bytes())

    def add(self, recipes: Iterable[Recipe]) -> None:
        """Tries those that are not on record. One far slower than the first is not scored."""
        known = {e.recipe.numerics(): e.quality for e in self.results.values() if e.quality}
        limits = tuple(_slowed(e.measurement) for e in scored(self.results.values())[:1])
        # Processes, since builds pause for a timing only when another process holds the host.
        context, cores = multiprocessing.get_context("spawn"), len(self.bench.confines.cores)
        with ProcessPoolExecutor(cores, context) as pool:
            trials = [
                pool.submit(
                    run_trial, self.bench, each, Shortcuts(known.get(each.numerics()), limits)
                )
                for each in recipes
                if each not in self.results
            ]
            for result in (each.result() for each in trials):
                self.results[result.recipe] = result
                self._save()
                print(self.config.name, result.recipe, result.failure or "", flush=True)

    def in_turns(self, recipes: Sequence[Recipe]) -> dict[Recipe, Timing]:
        """Trials run minutes apart, in which a shared host's speed can change by half."""
        with ExitStack() as stack, ThreadPoolExecutor(len(self.bench.confines.cores)) as pool:
            servers = list(pool.map(lambda e: stack.enter_context(self.bench.serve(e)), recipes))
            turns = take_turns(servers, TURNS)
        return {
            recipe: each.measurement.timing for recipe, each in zip(recipes, turns, strict=True)
        }

    def settle(self, recipes: Sequence[Recipe]) -> None:
        """Puts their timings in the order of a race, and keeps the best one's level."""
        timings = self.in_turns(recipes)
        measured = {each: found for each in recipes if (found := self.results[each].measurement)}
        best_ms = min(each.timing.mean_ms for each in measured.values())
        scale = best_ms / min(each.mean_ms for each in timings.values())
        for recipe, timing in timings.items():
            found = replace(
                measured[recipe], timing=replace(timing, mean_ms=scale * timing.mean_ms)
            )
            self.results[recipe] = replace(self.results[recipe], measurement=found)
        self._save()

    def _save(self) -> None:
        self._file.write_bytes(pickle.dumps(self.results))
