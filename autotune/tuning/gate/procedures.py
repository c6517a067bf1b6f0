"""The gate's work on processes, each of which runs whole on one machine of the fleet."""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.bench import Bench
from autotune.host import lock
from autotune.host.sandbox import SandboxError
from autotune.measure.server import Server, load_packaged
from autotune.measure.timing import Stint
from autotune.measure.turns import Turns, take_turns
from autotune.recipe import Recipe
from autotune.tuning.gate.accuracy import Verdict, error_limits
from autotune.workload.bundle import Part


@dataclass(frozen=True)
class Entrant:
    recipe: Recipe
    variant: str  # hash of its artifact and of the settings that decide its outputs
    package: Path | None = None  # a registered version, which is served from its own files

    @property
    def load(self) -> Callable[[], Any] | None:
        return partial(load_packaged, self.package) if self.package else None


def assess(
    bench: Bench, entrant: Entrant, rows: Part, assessor: Callable[..., Any], floor: float
) -> Any:
    """What `assessor(scoring, rows, outputs, floor)` makes of its outputs."""
    with bench.serve(entrant.recipe, entrant.load) as server:
        outputs = server.ask(Server.outputs, rows)
        return server.call(assessor, bench.builder.bundle.facts.scoring, rows, outputs, floor)


def judge_equality(bench: Bench, recipe: Recipe) -> Verdict:
    bundle = bench.builder.bundle
    with contextlib.suppress(SandboxError), bench.serve(recipe) as server:
        outputs, reference = (
            server.ask(Server.outputs, bundle.probes),
            bundle.probes.truth().reference,
        )
        if bundle.facts.scoring.equal(outputs, reference):
            score = bundle.facts.original_score
            reason = "equals the original on the search rows and a few of the holdout's"
            limits = error_limits(outputs, reference)
            return Verdict("passed", reason, False, score, score, 1.0, error_limits=limits)
    return Verdict("failed", "the budget left no time to check it")


def race(
    bench: Bench, entrants: Sequence[Entrant], stint: Stint, rows: Part, within_s: float
) -> dict[int, Turns]:
    """By each entrant's place in the list. Leaves out any that does not load."""
    end = time.monotonic() + within_s
    with contextlib.ExitStack() as stack:
        servers = {}
        for at, entrant in enumerate(entrants):
            with contextlib.suppress(SandboxError):
                servers[at] = stack.enter_context(bench.serve(entrant.recipe, entrant.load, rows))
                servers[at].pause()
        with lock.exclusive(bench.confines.deadline):
            turns = take_turns(list(servers.values()), stint, end) if servers else []
            raced = dict(zip(servers, turns, strict=True))
            # A registered version runs its own release's code, which may not tell its stages.
            for at in [each for each in raced if not entrants[each].package]:
                raced[at] = replace(raced[at], around_ms=servers[at].ask(Server.around_ms))
        return raced
