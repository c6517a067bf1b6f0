"""A champion through MLflow and `autotune predict`, and the time to read a larger table.

Run it in the folder of the search.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

from autotune.state import State
from autotune.tracking import store
from autotune.tracking.package import load_package, variant_of
from autotune.tracking.registry import Registry
from autotune.workload.data import load_data
from autotune.workload.data.rows import Wanted

ANY = Wanted(text=None, reads_labels=False)


def by_hand(variant: Path, engine: Callable[..., Any], inputs: int) -> Callable[[list[str]], Any]:
    """The tokenizer, and then the runtime's own call."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(variant / "tokenizer.json"))

    def predict(texts: list[str]) -> Any:
        found = tokenizer.encode(texts[0])
        fields = (found.ids, found.attention_mask, found.type_ids)[:inputs]
        return engine([np.array([each], np.int64) for each in fields])

    return predict


def time_mlflow(package: Path, texts: list[str]) -> None:
    model = load_package(package)
    raw = model.get_raw_model()
    [(_, feed)] = raw.feeder.batches(texts[:1], 1)
    ways = {"MLflow": model.predict, "by hand": by_hand(variant_of(package), raw.engine, len(feed))}
    calls_ms: dict[str, list[float]] = {name: [] for name in ways}
    for number, text in enumerate(texts[:3000]):
        ways["by hand"]([text])  # so that neither meets a new length first
        for name in list(ways)[:: (-1) ** number]:
            started = time.perf_counter()
            ways[name]([text])
            calls_ms[name].append(1000 * (time.perf_counter() - started))
    more = np.subtract(*calls_ms.values())
    print(f"Through MLflow: {np.median(more):.3f} ms more than {np.median(calls_ms['by hand']):.3f} ms, "
          f"at the median; {more.mean():.3f} ms on average")  # fmt: skip


def time_predict(name: str, table: Path, recorded: float) -> None:
    command = [sys.executable, "-m", "autotune", "predict", name, "--json", "--data", table]
    started, peak_mb = time.monotonic(), 0.0
    process = psutil.Popen(
        [*command, "--out", table.with_suffix(".parquet")], stdout=subprocess.PIPE
    )
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak_mb = max(peak_mb, sum(each.memory_info().rss for each in family) / 1e6)
        time.sleep(1)
    rows, seconds = json.load(process.stdout)["rows"], time.monotonic() - started
    print(f"predict: {rows:,} rows in {seconds:.0f} s, {rows / seconds / recorded:.0%} of the champion's "
          f"{recorded:,.0f} a second; its processes peak at {peak_mb:,.0f} MB")  # fmt: skip


def time_loading(table: Path) -> None:
    def once() -> float:
        started = time.perf_counter()
        load_data(str(table), ANY).keys()
        return time.perf_counter() - started

    print(f"Loading {table.stem} rows: {statistics.median(once() for _ in range(3)):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the registered model")
    parser.add_argument(
        "table", help="of texts or numbers, whose rows are repeated to make large ones"
    )
    parser.add_argument("--rows", nargs="*", type=int, default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    given = load_data(arguments.table, ANY)
    sample = pd.DataFrame(given.texts or (given.arrays or {})["features"], columns=given.columns)
    registry = Registry(store.connect_existing(State.here()), arguments.name)
    champion = registry.required("champion")
    with tempfile.TemporaryDirectory() as scratch:
        (package := Path(scratch, "package")).mkdir()
        registry.download(champion, package)
        if given.texts:
            time_mlflow(package, given.texts)
        for rows in arguments.rows:
            repeated = sample.sample(rows, replace=True, random_state=0)
            repeated.to_csv(table := Path(scratch, f"{rows}.csv"), index=False)
            time_loading(table)
            time_predict(arguments.name, table, float(champion.tags["throughput_rows_per_s"]))


if __name__ == "__main__":
    main()
