"""Searches each workload, then races the champion against eager PyTorch and the peers."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from autotune.host.hardware import detect_hardware
from autotune.host.sandbox import Confines, Sandbox
from autotune.measure.server import Server
from autotune.measure.timing import Stint
from autotune.measure.turns import take_turns
from autotune.tracking.package import load_package
from autotune.tuning.gate.accuracy import judge
from autotune.workload.bundle import ONLY_OUTPUT, Part
from autotune.workload.metrics import Scoring, Truth
from benchmarks import peers
from benchmarks.workloads import WORKLOADS, Material, Workload, lay_out

CHAMPION = "autotune champion"
FLOOR = 0.99


@dataclass(frozen=True)
class Finish:
    cost: float  # ms a row; or MB over those of a process that serves nothing
    kept: float
    gate: str  # what the gate's accuracy checks say of it on the scored rows


def search(material: Material, budget: str, work: Path) -> dict[str, Any]:
    (work / "autotune.yaml").write_text(yaml.safe_dump(material.config))
    autotune = partial(subprocess.run, cwd=work, check=True, stdout=subprocess.PIPE)
    command = [sys.executable, "-m", "autotune"]
    report = autotune([*command, "search", "--budget", budget, "--json"]).stdout
    autotune([*command, "pull", "champion", "--to", "champion"])
    return dict(json.loads(report))


def save_rows(workload: Workload, rows: list[Any], part: Part) -> None:
    part.save_inputs(peers.preprocess(workload, rows))


class Nothing:
    def predict(self, rows: Any) -> Any:
        return rows


def load_here(load: Callable[[], Any]) -> Any:
    """So that every process imports this file, and all start from the same memory."""
    return load()


def race(workload: Workload, material: Material, work: Path, seconds: float) -> dict[str, Finish]:
    confines = Confines(cores=detect_hardware().cores, log=work / "peers.log")
    folder = work / "peers"
    withheld, scored = Part(folder / "withheld"), Part(folder / "scored")
    if not (folder / "built").exists():
        folder.mkdir()
        with Sandbox(confines) as sandbox:
            sandbox.call(save_rows, workload, material.withheld, withheld)
            sandbox.call(save_rows, workload, material.scored, scored)
            sandbox.call(peers.build, workload, material.calibration, folder)
        (folder / "built").touch()
    loaders: dict[str, Callable[[], Any]] = {
        name: partial(peers.Peer, workload, name, folder, len(confines.cores))
        for name in (peers.EAGER, *peers.FILES)
    }
    loaders[CHAMPION] = partial(load_package, work / "champion")
    with contextlib.ExitStack() as stack:
        servers, outputs = {}, {}
        for name, load in loaders.items():
            server = servers[name] = stack.enter_context(Sandbox(confines))
            server.host(Server, partial(load_here, load), withheld, workload.rows_per_call)
            saved = folder / f"{name}.npz"
            if name == CHAMPION or workload.objective == "memory" or not saved.exists():
                np.savez(saved, **server.ask(Server.outputs, scored))
            outputs[name] = dict(np.load(saved))
            server.pause()
        with Sandbox(confines) as empty:
            empty.host(Server, Nothing, withheld, workload.rows_per_call)
            empty_mb = empty.ask(Server.report, [1.0]).memory_mb
        turns = take_turns(list(servers.values()), Stint(seconds))
    truth = Truth(outputs[peers.EAGER], material.labels, np.arange(len(scored)))
    scoring = Scoring("classes", "accuracy", ONLY_OUTPUT)
    if material.labels is None:
        scoring = Scoring("embeddings", "cosine", ONLY_OUTPUT)
    finishes = {}
    for name, each in zip(servers, turns, strict=True):
        verdict = judge(scoring, outputs[name], truth, FLOOR, len(scored))
        cost = each.measurement.timing.ms_per_row
        if workload.objective == "memory":
            cost = each.measurement.memory_mb - empty_mb
        finishes[name] = Finish(cost, verdict.kept, verdict.status)
    return finishes


def report(name: str, outcome: dict[str, Any], finishes: dict[str, Finish]) -> None:
    unit = "MB" if WORKLOADS[name].objective == "memory" else "ms a row"
    champion = finishes[CHAMPION]
    print(f"\n## {name}: {outcome['trials']} trials in {outcome['elapsed_s']:.0f} s")
    print(f"\nChampion: {outcome['champion']['recipe']}\n")
    print(f"| Model | {unit} | Kept | Gate | Champion's gain over it |\n" + "|---" * 5 + "|")
    for model, finish in finishes.items():
        gain = finish.cost / champion.cost
        print(f"| {model} | {finish.cost:.4g} | {finish.kept:.2%} | {finish.gate} | {gain:.2f}x |")
    rivals = sorted((f.cost, n) for n, f in finishes.items() if n != CHAMPION and f.kept >= FLOOR)
    for at, (cost, model) in enumerate(rivals):
        title, gain = "Next peer" if at else "Best peer", cost / champion.cost
        print(f"\n{title}: {model}. The champion's gain over it is {gain:.2f}x.", flush=True)
        if finishes[model].gate == "passed":
            break


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder with sentiment/, photos/ and sentences/"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:3])
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--seconds", type=float, default=8, help="for which each model is timed")
    parser.add_argument("--keep", type=Path, help="work here, and reuse the peers and study in it")
    arguments = parser.parse_args()
    print(detect_hardware().describe())
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.workloads:
            work = (arguments.keep or Path(scratch)).resolve() / name
            work.mkdir(parents=True, exist_ok=True)
            material = lay_out(WORKLOADS[name], arguments.data, work)
            outcome = search(material, arguments.budget, work)
            report(name, outcome, race(WORKLOADS[name], material, work, arguments.seconds))
