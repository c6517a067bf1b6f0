"""How soon the planner, plain TPE and random search come near the best variant of one space."""

import argparse
import math
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from pathlib import Path

import optuna

from autotune.agent.allowed import Allowed
from autotune.agent.planner import Planner
from autotune.backends.builder import Builder
from autotune.goal import Goal, goal_for
from autotune.measure.profile import Profile
from autotune.recipe import Recipe
from autotune.trial import Result, Shortcuts, run_trial, scored
from autotune.tuning.sampler import Sampler
from autotune.tuning.space import load_space, plan_recipes
from autotune.workload.bundle import Bundle
from benchmarks.recording import MODELS, Recording

# Small enough to try whole. A larger one would cost the blind samplers more than the planner.
SPACE = {
    "runtime": ["torch", "onnxruntime", "openvino"],
    "pruning": [0.0], "downsampling": [0.0], "escalation": [0.0], "spared": [0.0],
    "recovery": [False], "options": [],
}  # fmt: skip
NEAR, CONTENDING = 1.05, 2.2  # in cost, to the best
PROCESS_START_S, WORST_MS = 0.3, 1e6

Strategy = Generator[Recipe, Result, None]  # yields a recipe, and is sent its result


@dataclass(frozen=True)
class Problem:
    allowed: Allowed
    goal: Goal
    profile: Profile
    builder: Builder

    def cost(self, result: Result) -> float:
        hopeful = [each for each in scored([result]) if self.goal.has_hope(each)]
        return self.goal.cost(hopeful[0].measurement) if hopeful else WORST_MS


def planned(problem: Problem, seed: int) -> Strategy:
    sample = Sampler(
        [*problem.allowed.recipes, problem.allowed.original], problem.goal, seed
    ).ranked
    planner = Planner(problem.allowed, problem.goal, problem.builder, sample, problem.profile)
    while proposal := planner.propose([], math.inf):
        planner.observe((yield proposal.recipe))


def plain_tpe(problem: Problem, seed: int) -> Strategy:
    """Optuna's defaults. An impossible or repeated proposal becomes the nearest new one, for free."""
    space = Sampler(problem.allowed.recipes, problem.goal)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    untried = set(problem.allowed.recipes) - {problem.allowed.original}
    yield problem.allowed.original
    while untried:
        trial = study.ask()
        settings = {n: trial.suggest_categorical(n, each) for n, each in space.choices.items()}
        untried.remove(recipe := next(each for each in space.nearest(settings) if each in untried))
        study.tell(trial, problem.cost((yield recipe)))


def at_random(problem: Problem, seed: int) -> Strategy:
    others = [each for each in problem.allowed.recipes if each != problem.allowed.original]
    for recipe in [problem.allowed.original, *random.Random(seed).sample(others, len(others))]:
        _ = yield recipe


STRATEGIES = {"Planner": planned, "Plain TPE": plain_tpe, "Random": at_random}
Trial = Callable[[Recipe], tuple[Result, float]]  # the result, and its seconds


def replayed(recording: Recording, builder: Builder) -> Trial:
    """A trial pays for the steps that are not cached, its timing, and scoring unless known."""
    steps_s, scoring_s = {}, {}
    for each in recording.results.values():
        for step, folder in zip(
            builder.steps(each.recipe), builder.folders(each.recipe), strict=True
        ):
            steps_s[folder] = max(each.steps_s.get(step.name, 0), steps_s.get(folder, 0))
        numerics = each.recipe.numerics()
        scoring_s[numerics] = max(each.scoring_s, scoring_s.get(numerics, 0))

    def trial(recipe: Recipe) -> tuple[Result, float]:
        result, unbuilt = recording.results[recipe], builder.unbuilt(recipe)
        if result.measurement is None:
            return result, result.duration_s
        for folder in unbuilt:
            folder.mkdir()
        seconds = sum(map(steps_s.__getitem__, unbuilt)) + PROCESS_START_S * (1 + bool(unbuilt))
        seconds += result.measurement.cold_start_ms / 1000 + result.timing_s
        return result, seconds + scoring_s.pop(recipe.numerics(), 0)

    return trial


def live(recording: Recording, builder: Builder) -> Trial:
    confines = replace(recording.bench.confines, threads=None)
    bench, known = replace(recording.bench, builder=builder, confines=confines), {}

    def trial(recipe: Recipe) -> tuple[Result, float]:
        started = time.monotonic()
        result = run_trial(bench, recipe, Shortcuts(known.get(recipe.numerics())))
        known[recipe.numerics()] = result.quality
        return result, time.monotonic() - started

    return trial


def seconds_to(winners: set[Recipe], strategy: Strategy, trial: Trial) -> float:
    recipe, total_s = next(strategy), 0.0
    while True:
        result, seconds = trial(recipe)
        total_s += seconds
        if recipe in winners:
            return total_s
        try:
            recipe = strategy.send(result)
        except StopIteration:
            return math.inf


def compare(recording: Recording, seeds: int, is_live: bool) -> None:
    config, real = recording.config, recording.bench.builder
    hardware, facts = real.hardware, real.bundle.facts
    plan = plan_recipes(load_space("default").model_copy(update=SPACE), config, hardware, facts)
    for threads in sorted({each.threads for each in plan.recipes}, reverse=True):
        recording.add(each for each in plan.recipes if each.threads == threads)
    problem = Problem(
        plan.allowed(hardware, facts), goal_for(config, facts), recording.profile, real
    )
    costs = {recipe: problem.cost(recording.results[recipe]) for recipe in plan.recipes}
    if not is_live:
        recording.settle([each for each in costs if costs[each] < CONTENDING * min(costs.values())])
        costs = {recipe: problem.cost(recording.results[recipe]) for recipe in plan.recipes}
    winners = {recipe for recipe in costs if costs[recipe] <= NEAR * min(costs.values())}
    print(f"\n{config.name}: {len(costs)} recipes. Near the best: {'; '.join(map(str, winners))}")
    for name, strategy in STRATEGIES.items():
        found = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as scratch:  # an empty cache
                copy = Path(scratch, real.bundle.folder.name)
                shutil.copytree(real.bundle.folder, copy, copy_function=_link)
                builder = replace(real, bundle=Bundle(copy))
                trial = (live if is_live else replayed)(recording, builder)
                proposals = strategy(replace(problem, builder=builder), seed)
                found.append(seconds_to(winners, proposals, trial))
        spread = f"{min(found):.0f} to {max(found):.0f}"
        print(f"{name}: median {statistics.median(found):.1f} s ({spread})", flush=True)


def _link(source: str, target: str) -> None:
    Path(target).symlink_to(source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with sentiment/, photos/ and letters/")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--live", action="store_true", help="run each trial again, not its record")
    parser.add_argument("--keep", type=Path, help="work here, and reuse the trials in it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            work = (arguments.keep or Path(scratch)).resolve() / name
            recording = Recording(name, arguments.data.resolve(), work)
            compare(recording, arguments.seeds, arguments.live)


if __name__ == "__main__":
    main()
