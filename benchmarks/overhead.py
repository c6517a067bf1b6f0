"""The time to propose and log one trial, early and late in a long study of stand-in trials."""

import argparse
import random
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from autotune.agent.planner import Planner
from autotune.config import load_config
from autotune.measure.quality import Quality
from autotune.measure.server import Measurement
from autotune.measure.timing import Timing
from autotune.recipe import Recipe
from autotune.state import State
from autotune.tracking import store
from autotune.tracking.registry import Registry
from autotune.trial import Result
from autotune.tuning.budget import Budget
from autotune.tuning.preparation import begin
from autotune.tuning.progress import Progress
from autotune.tuning.session import open_session
from autotune.tuning.trials import Trials

CONFIG = Path(__file__).parents[1] / "examples/digits/autotune.yaml"
CORES, TIMED_TRIALS = 16, 50  # enough cores for a space of many thousand recipes


def stand_in(recipe: Recipe) -> Result:
    """Close enough to the others that nothing is ruled out."""
    draw = random.Random(repr(recipe)).random
    timing = Timing.of([1 + draw() / 2] * 2, 1)
    regrets = (draw() / 500,) * 100
    quality = Quality(1 - regrets[0], 1 - regrets[0], draw() / 10, False, regrets)
    return Result(recipe, Measurement(timing, 100 + 50 * draw(), 100), quality)


class Enough(Exception):
    pass


class InstantPool:
    def __init__(self) -> None:
        self.running_recipes: list[Recipe] = []
        self.ends: list[float] = []

    @property
    def running(self) -> list[Recipe]:
        return list(self.running_recipes)

    def submit(self, _: object, recipe: Recipe, __: object) -> None:
        self.running_recipes.append(recipe)

    def collect(self, _: float) -> Result:
        self.ends.append(time.perf_counter())
        if len(self.ends) > TIMED_TRIALS:
            raise Enough
        return stand_in(self.running_recipes.pop())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", type=int, default=[100, 1000, 5000])
    config = load_config(CONFIG, {"objective": "throughput"})
    with tempfile.TemporaryDirectory() as scratch:
        (state := State(Path(scratch))).create()
        registry = Registry(store.connect(state), config.name)
        with begin(config, Budget(86_400), state) as preparation:
            preparation.hardware = replace(preparation.hardware, cores=list(range(CORES)))
            with open_session(preparation, registry, Progress()) as session:
                study, builder = session.study, session.bench.builder
                allowed = session.plan.allowed(builder.hardware, builder.bundle.facts)
                allowed = replace(allowed, ladders=replace(allowed.ladders, recovery=False))
                planner = Planner(allowed, session.schedule.goal, builder, study.sampler.ranked)
                trials = Trials(session, planner, None, session.bench, slots=1)
                filling = [*random.Random(0).sample(allowed.recipes, len(allowed.recipes))]
                filling.append(allowed.original)
                for count in parser.parse_args().trials:
                    while len(study.entries) < count:
                        if (recipe := filling.pop()) not in planner.evidence.tried:
                            session.record(stand_in(recipe), "filling", planner.evidence)
                            planner.observe(study.entries[-1].result)
                    try:
                        trials.work(pool := InstantPool())
                    except Enough:
                        report(count, pool.ends, [e.reason for e in study.entries[count:]])


def report(count: int, ends: list[float], reasons: list[str]) -> None:
    each_ms = [1000 * (after - before) for before, after in pairwise(ends)]
    sampled = [ms for ms, reason in zip(each_ms, reasons[1:], strict=False) if "sampler" in reason]
    by_sampler = f"{statistics.median(sampled):.0f} ms" if sampled else "-"
    print(
        f"After {count} trials: {statistics.mean(each_ms):.0f} ms a trial; "
        f"{by_sampler} for the {len(sampled)} that TPE chose",
        flush=True,
    )


if __name__ == "__main__":
    main()
