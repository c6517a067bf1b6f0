"""Searches a model, then a fine-tuned copy in half the budget, with and without that memory."""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune.backends.base import Step
from autotune.backends.builder import Builder
from autotune.backends.cuts import recover
from autotune.bench import Bench
from autotune.host.sandbox import Confines, Sandbox
from autotune.measure.timing import Stint
from autotune.measure.turns import take_turns
from autotune.recipe import Recipe
from autotune.report.record import Record
from autotune.state import State
from autotune.trial import scored
from autotune.tuning.budget import parse_duration
from autotune.workload.bundle import Bundle
from benchmarks import peers
from benchmarks.race import search
from benchmarks.workloads import WORKLOADS, Material, Workload, lay_out

NEAR, RACED_WITHIN, TURNS = 1.05, 2.5, Stint(4)
STEPS, BATCH = 30, 10
VERSIONED = ("distilbert", "resnet18", "resnet50")


def fine_tune(workload: Workload, rows: list[Any], folder: Path) -> str:
    """On its own answers, in training mode, which moves every weight. Gives the new `model`."""
    import timm
    import torch
    import transformers

    torch.manual_seed(0)
    name = workload.model.partition(":")[2]
    if workload.kind == "vision":
        network = timm.create_model(name, pretrained=True)
        images = torch.from_numpy(peers.preprocess(workload, rows)["x"])
        train(network, lambda span: network(images[span]))
        timm.models.save_for_hf(network, str(folder))
        return f"timm:local-dir:{folder}"
    network = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    encode = partial(tokenizer, padding=True, return_tensors="pt")
    train(network, lambda span: network(**encode(rows[span])).logits)
    network.config.problem_type = "single_label_classification"  # as transformers' own loss notes
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"hf:{folder}"


def train(network: Any, logits: Callable[[slice], Any]) -> None:
    import torch

    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-5)
    for start in range(0, STEPS * BATCH, BATCH):
        span = slice(start, start + BATCH)
        network.eval()
        with torch.no_grad():
            labels = logits(span).argmax(1)
        network.train()
        torch.nn.functional.cross_entropy(logits(span), labels).backward()
        optimizer.step()
        optimizer.zero_grad()


def promotable(record: Record) -> dict[Recipe, int]:
    """Its champion and the trials near its best, each with its end in seconds from the start."""
    goal, champion, found = record.evidence.goal, champion_of(record), {}
    most = RACED_WITHIN * record.evidence.cost(record.evidence.leaders()[0])
    for entry in record.entries:
        for each in filter(goal.has_hope, scored([entry.result])):
            likely = each.quality.regret() <= goal.allowed_loss
            if each.recipe == champion or (likely and goal.cost(each.measurement) <= most):
                found[each.recipe] = round(entry.finished_at - record.dossier.started_at)
    return found


def champion_of(record: Record) -> Recipe:
    label = (record.dossier.outcome or {})["champion"]["label"]
    return next(e.result.recipe for e in record.entries if str(e.result.recipe) == label)


def searched(material: Material, budget: str, work: Path) -> tuple[Record, Bundle]:
    search(material, budget, work)
    record = Record.read(state := State(work / ".autotune"), None)
    bundles = map(Bundle, state.cache.glob("workload-*"))
    return record, next(e for e in bundles if e.facts.source == record.dossier.facts.source)


def in_turns(searches: list[tuple[Record, Bundle]]) -> list[dict[Recipe, float]]:
    """Mean ms in one race, since a shared host's speed can change by half between searches."""
    rows = searches[0][1].holdout  # on which no cascade's rule was set
    with ExitStack() as stack:
        servers = {}
        for at, (record, bundle) in enumerate(searches):
            bench = Bench(Builder(bundle, record.dossier.hardware), Confines(), request_rows=1)
            for recipe in promotable(record):
                servers[at, recipe] = stack.enter_context(bench.serve(recipe, timed=rows))
        turns = dict(zip(servers, take_turns(list(servers.values()), TURNS), strict=True))
    return [
        {recipe: e.measurement.timing.mean_ms for (of, recipe), e in turns.items() if of == at}
        for at in range(len(searches))
    ]


def report(searches: dict[str, tuple[Record, Bundle]]) -> None:
    timings, records = in_turns(list(searches.values())), [e for e, _ in searches.values()]
    first_ms = timings[0][champion_of(records[0])]
    for title, record, found in zip(searches, records, timings, strict=True):
        reached_s = [s for e, s in promotable(record).items() if found[e] <= NEAR * first_ms]
        print(
            f"{title}: {champion_of(record)} takes {found[champion_of(record)]:.3g} ms, "
            f"after a search of {(record.dossier.outcome or {})['elapsed_s']:.0f} s. The first "
            f"version's speed came after {min(reached_s, default=None)} s. The trials began after "
            f"{trials_began_at(record) - record.dossier.started_at:.0f} s; "
            f"{variants_a_minute(record):.1f} variants a minute"
        )


def trials_began_at(record: Record) -> float:
    return record.entries[0].finished_at - record.entries[0].result.duration_s


def variants_a_minute(record: Record) -> float:
    """From the first trial's start to the last one's end, less the steps that recover."""
    steps_s = [step for entry in record.entries for step in entry.result.steps_s.items()]
    seconds = record.entries[-1].finished_at - trials_began_at(record)
    seconds -= sum(each for name, each in steps_s if name == Step(recover).name)
    return 60 * len(scored(entry.result for entry in record.entries)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with sentiment/ and photos/")
    parser.add_argument("--workload", choices=VERSIONED, default=VERSIONED[0])
    parser.add_argument("--budget", default="10m", help="of the first search")
    parser.add_argument("--keep", type=Path, help="an empty folder to work in")
    parser.add_argument("--no-control", action="store_true", help="skip the one with no memory")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    half = f"{parse_duration(arguments.budget) / 2:g}s"
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).resolve()
        (work := root / "both").mkdir(parents=True)
        material = lay_out(workload, arguments.data, work)
        searches = {"First version": searched(material, arguments.budget, work)}
        with Sandbox(Confines()) as sandbox:
            model = sandbox.call(fine_tune, workload, material.calibration, root / "second")
        control = {} if arguments.no_control else {"With no memory": root / "alone"}
        for title, folder in ({"Second version": work} | control).items():
            folder.mkdir(exist_ok=True)
            second = lay_out(workload, arguments.data, folder)
            config = second.config | {"model": model}
            searches[title] = searched(replace(second, config=config), half, folder)
        report(searches)


if __name__ == "__main__":
    from benchmarks import versions  # under the name by which a sandbox can import it

    versions.main()
