"""Searches DistilBERT, then a fine-tuned second version of it under the same name."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from autotune.host.sandbox import Confines, Sandbox
from autotune.report.record import Record
from autotune.state import State
from autotune.trial import scored
from benchmarks.race import search
from benchmarks.workloads import WORKLOADS, lay_out

NEAR, STEPS, BATCH = 1.05, 30, 10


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


def seconds_to(record: Record, ms: float) -> float | None:
    """From the command's start, until a trial that could be promoted is about as fast."""
    goal = record.evidence.goal
    return next(
        (
            round(entry.finished_at - record.dossier.started_at)
            for entry in record.entries
            for each in filter(goal.has_hope, scored([entry.result]))
            if goal.cost(each.measurement) <= NEAR * ms
            and each.quality.regret() <= goal.allowed_loss
        ),
        None,
    )


def variants_a_minute(record: Record) -> float:
    """From the first trial's start to the last one's end, less the time of recovery."""
    first, last = record.entries[0], record.entries[-1]
    rounds = {e.result.recipe.recovery for e in record.entries if e.result.recipe.recovery}
    seconds = last.finished_at - first.finished_at + first.result.duration_s
    seconds -= sum(each[-1].seconds for each in rounds)
    return 60 * len(scored(entry.result for entry in record.entries)) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with sentiment/")
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--keep", type=Path, help="work here, and go on from a race's search in it")
    arguments, workload = parser.parse_args(), WORKLOADS["distilbert"]
    with tempfile.TemporaryDirectory() as scratch:
        work = (arguments.keep or Path(scratch)).resolve() / "distilbert"
        work.mkdir(parents=True, exist_ok=True)
        material, state = lay_out(workload, arguments.data, work), State(work / ".autotune")
        if not state.searches.exists():
            search(material, arguments.budget, work)
        first = Record.read(state, None)
        champion = (first.dossier.outcome or {})["champion"]
        [won] = scored(e.result for e in first.entries if str(e.result.recipe) == champion["label"])
        ms = first.evidence.cost(won)
        with Sandbox(Confines()) as sandbox:
            model = workload.model.removeprefix("hf:")
            sandbox.call(fine_tune, model, material.calibration, work / "second")
        config = material.config | {"model": "hf:second"}
        search(replace(material, config=config), arguments.budget, work)
        for name, record in {"First": first, "Second": Record.read(state, None)}.items():
            champion = (record.dossier.outcome or {})["champion"]
            print(
                f"{name} version: {ms:.3g} ms after {seconds_to(record, ms)} s; "
                f"{variants_a_minute(record):.1f} variants a minute; "
                f"champion {champion['label']} at {champion['speedup']:.2f}x"
            )


if __name__ == "__main__":
    from benchmarks import versions  # under the name by which a sandbox can import it

    versions.main()
