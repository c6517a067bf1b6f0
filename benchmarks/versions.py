"""Searches DistilBERT, then a fine-tuned second version of it under the same name."""

import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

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
from autotune.workload.bundle import Bundle
from benchmarks.race import search
from benchmarks.workloads import WORKLOADS, lay_out

NEAR, RACED_WITHIN, TURNS = 1.05, 2.5, Stint(4)
STEPS, BATCH = 30, 10


def fine_tune(model: str, texts: list[str], folder: Path) -> None:
    """On its own answers, with dropout, which moves every weight."""
    import torch
    import transformers

    torch.manual_seed(0)
    network = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-5)
    for step in range(STEPS):
        batch = tokenizer(texts[step * BATCH :][:BATCH], padding=True, return_tensors="pt")
        with torch.no_grad():
            labels = network.eval()(**batch).logits.argmax(1)
        network.train()(**batch, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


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


def in_turns(records: list[Record], state: State) -> list[dict[Recipe, float]]:
    """Mean ms in one race, since a shared host's speed can change by half between searches."""
    bundles = {(e := Bundle(folder)).facts.source: e for folder in state.cache.glob("workload-*")}
    with ExitStack() as stack:
        servers = {}
        for at, record in enumerate(records):
            hardware, bundle = record.dossier.hardware, bundles[record.dossier.facts.source]
            bench = Bench(Builder(bundle, hardware), Confines(), request_rows=1)
            rows = bundles[records[0].dossier.facts.source].search
            for recipe in promotable(record):
                servers[at, recipe] = stack.enter_context(bench.serve(recipe, timed=rows))
        turns = dict(zip(servers, take_turns(list(servers.values()), TURNS), strict=True))
    return [
        {recipe: e.measurement.timing.mean_ms for (of, recipe), e in turns.items() if of == at}
        for at in range(len(records))
    ]


def report(records: list[Record], state: State) -> None:
    timings = in_turns(records, state)
    champions_ms = [found[champion_of(e)] for e, found in zip(records, timings, strict=True)]
    for record, found, own_ms in zip(records, timings, champions_ms, strict=True):
        first_s, own_s = (
            min((s for e, s in promotable(record).items() if found[e] <= NEAR * ms), default=None)
            for ms in (champions_ms[0], own_ms)
        )
        print(
            f"{champion_of(record)} takes {own_ms:.3g} ms. That speed came after {own_s} s, and "
            f"the first version's after {first_s} s; {variants_a_minute(record):.1f} variants a minute"
        )


def variants_a_minute(record: Record) -> float:
    """From the first trial's start to the last one's end, less the steps that recover."""
    first, last = record.entries[0], record.entries[-1]
    steps_s = [step for entry in record.entries for step in entry.result.steps_s.items()]
    seconds = last.finished_at - first.finished_at + first.result.duration_s
    seconds -= sum(each for name, each in steps_s if name == Step(recover).name)
    return 60 * len(scored(entry.result for entry in record.entries)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with sentiment/")
    parser.add_argument("--budget", default="10m")
    parser.add_argument("--keep", type=Path, help="work here, and go on from a race's search in it")
    arguments, workload = parser.parse_args(), WORKLOADS["distilbert"]
    with tempfile.TemporaryDirectory() as scratch:
        work = (arguments.keep or Path(scratch)).resolve() / "distilbert"
        work.mkdir(parents=True, exist_ok=True)
        material, state = lay_out(workload, arguments.data, work), State(work / ".autotune")
        if not state.searches.exists():
            search(material, arguments.budget, work)
        first = Record.read(state, None)
        with Sandbox(Confines()) as sandbox:
            model = workload.model.removeprefix("hf:")
            sandbox.call(fine_tune, model, material.calibration, work / "second")
        config = material.config | {"model": "hf:second"}
        search(replace(material, config=config), arguments.budget, work)
        report([first, Record.read(state, None)], state)


if __name__ == "__main__":
    from benchmarks import versions  # under the name by which a sandbox can import it

    versions.main()
