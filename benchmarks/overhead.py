"""The search's own cost, with stand-in trials: for one trial of a long study, and on many workers."""

import argparse
import contextlib
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from autotune.agent.planner import Planner
from autotune.bench import Bench
from autotune.cluster.fleet import MAX_SLOTS, Fleet
from autotune.cluster.nodes import Node
from autotune.config import load_config
from autotune.host.hardware import Hardware
from autotune.host.lock import OutOfTime
from autotune.measure.quality import Quality
from autotune.measure.server import Measurement
from autotune.measure.timing import Timing
from autotune.recipe import Recipe
from autotune.state import State
from autotune.trial import Result
from autotune.tuning.budget import Budget
from autotune.tuning.preparation import begin
from autotune.tuning.progress import Progress
from autotune.tuning.session import Session, open_registry, open_session
from autotune.tuning.trials import Trials

CONFIG = Path(__file__).parents[1] / "examples/digits/autotune.yaml"
CORES, TIMED_TRIALS = 16, 50  # enough cores for a space of many thousand recipes
TRIAL_S, STEP_S = (4, 10), (6, 14)  # to load, time and score DistilBERT; for a step of its build


def stand_in(recipe: Recipe) -> Result:
    """Close enough to the others that nothing is ruled out."""
    draw = random.Random(repr(recipe)).random
    timing = Timing.of([1 + draw() / 2] * 2, 1)
    regrets = (draw() / 500,) * 100
    quality = Quality(1 - regrets[0], 1 - regrets[0], draw() / 10, False, regrets)
    return Result(recipe, Measurement(timing, 100 + 50 * draw(), 100), quality)


class SimulatedNode(Node):
    def __init__(self, hardware: Hardware, spans: list[list[float]], sleeps: bool) -> None:
        super().__init__(hardware)
        self._spans, self._sleeps = spans, sleeps

    def run(
        self, _: Any, bench: Bench, recipes: Sequence[Recipe], __: Any, stop: threading.Event
    ) -> Any:
        [recipe], span = recipes, [time.monotonic(), float("inf")]
        self._spans.append(span)
        if self._sleeps:
            draw, made = random.Random(repr(recipe)).uniform, bench.builder.makes(recipe)
            if stop.wait(draw(*TRIAL_S) + sum(draw(*STEP_S) for _ in made)):
                raise OutOfTime
            for folder in made:
                folder.mkdir(exist_ok=True)
        span[1] = time.monotonic()
        return stand_in(recipe)


class SimulatedFleet(Fleet):
    def __init__(self, hardware: Hardware, slots: int) -> None:
        super().__init__(hardware)
        self.spans: list[list[float]] = []
        each = hardware if slots > 1 else replace(hardware, cores=[0])
        self._nodes = [
            SimulatedNode(each, self.spans, slots > 1) for _ in range(-(-slots // MAX_SLOTS))
        ]
        self.is_done = lambda: False

    def nodes(self) -> Sequence[Node]:
        if self.is_done():
            raise OutOfTime
        return self._nodes

    def warmed(self, bench: Bench) -> contextlib.AbstractContextManager[Bench]:
        return contextlib.nullcontext(bench)


@contextlib.contextmanager
def simulation(slots: int) -> Iterator[tuple[Session, Planner, SimulatedFleet]]:
    """The real planner, study and MLflow store."""
    config = load_config(CONFIG, {"objective": "throughput"})
    with tempfile.TemporaryDirectory() as scratch:
        (state := State(Path(scratch))).create()
        with begin(config, Budget(86_400), state) as preparation:
            fleet = SimulatedFleet(replace(preparation.hardware, cores=list(range(CORES))), slots)
            with open_session(
                preparation, fleet, open_registry(preparation), Progress()
            ) as session:
                allowed = session.plan.allowed(fleet.hardware, session.schedule.facts)
                allowed = replace(allowed, ladders=replace(allowed.ladders, recovery=False))
                sample = session.study.sampler.ranked
                yield (
                    session,
                    Planner(allowed, session.schedule.goal, session.bench.builder, sample),
                    fleet,
                )


def time_a_trial(counts: list[int]) -> None:
    with simulation(slots=1) as (session, planner, fleet):
        trials, recipes = Trials(session, planner, None), session.plan.recipes
        filling = [*random.Random(0).sample(recipes, len(recipes)), session.plan.original]
        fleet.is_done = lambda: len(fleet.spans) > TIMED_TRIALS
        for count in counts:
            while len(session.study.entries) < count:
                if (recipe := filling.pop()) not in planner.evidence.tried:
                    planner.observe(
                        session.record(stand_in(recipe), "filling", planner.evidence).result
                    )
            session.run.flush()
            fleet.spans.clear()
            with contextlib.suppress(OutOfTime):
                trials.work()
            session.run.flush()
            starts = [*(start for start, _ in fleet.spans[:-1]), time.monotonic()]
            each_ms = statistics.mean(1000 * (after - before) for before, after in pairwise(starts))
            print(f"After {count} trials: {each_ms:.0f} ms to propose and log one", flush=True)


def keep_busy(slots: int, seconds: float) -> None:
    with simulation(slots) as (session, planner, fleet):
        started = time.monotonic()
        fleet.is_done = lambda: time.monotonic() > started + seconds
        with contextlib.suppress(OutOfTime):
            Trials(session, planner, None).work()
        for since in (0, seconds / 3):
            first, last = started + since, started + seconds
            busy_s = sum(max(0, min(end, last) - max(start, first)) for start, end in fleet.spans)
            share = busy_s / (slots * (last - first))
            print(f"Simulated: {slots} slots were busy {share:.1%} of the time after {since:.0f} s")
        print(f"{len(fleet.spans)} trials in {seconds:.0f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", nargs="+", type=int, default=[100, 1000, 5000])
    parser.add_argument("--slots", type=int, help="measure how busy this many workers are kept")
    parser.add_argument("--seconds", type=float, default=180)
    arguments = parser.parse_args()
    if arguments.slots:
        keep_busy(arguments.slots, arguments.seconds)
    else:
        time_a_trial(arguments.trials)


if __name__ == "__main__":
    main()
