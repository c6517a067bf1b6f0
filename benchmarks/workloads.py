"""The benchmark's workloads: what the search is given, and what is kept from it."""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

WITHHELD_TEXTS, WITHHELD_PHOTOS, CALIBRATION_ROWS = 512, 128, 300
DISTILBERT = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"


@dataclass(frozen=True)
class Workload:
    model: str
    folder: str
    kind: str  # classifier, embedder or vision
    objective: str = "latency"
    rows_per_call: int = 1

    @property
    def transformer(self) -> bool:
        return self.model.startswith("hf:")


WORKLOADS = {
    "distilbert": Workload(DISTILBERT, "sentiment", "classifier"),
    "resnet50": Workload("timm:resnet50.a1_in1k", "photos", "vision"),
    "minilm": Workload(
        "hf:sentence-transformers/all-MiniLM-L6-v2", "sentences", "embedder", "throughput", 256
    ),
    "vit": Workload("hf:google/vit-base-patch16-224", "photos", "vision"),
    "distilbert-memory": Workload(DISTILBERT, "sentiment", "classifier", "memory"),
    "e5": Workload("hf:intfloat/e5-small-v2", "sentences", "embedder", "throughput", 256),
    "resnet18": Workload("timm:resnet18.a1_in1k", "photos", "vision"),
}


@dataclass(frozen=True)
class Material:
    """Texts, or image paths."""

    config: dict[str, Any]
    withheld: list[Any]  # from the search; the race is run on these
    calibration: list[Any]  # for the peers
    scored: list[Any]
    labels: np.ndarray | None


def lay_out(workload: Workload, data: Path, work: Path) -> Material:
    folder = data.resolve() / workload.folder
    config = {"name": "champion", "model": workload.model, "objective": workload.objective}
    if workload.kind == "embedder":
        pool = list(pd.read_csv(folder / "sentences.csv", keep_default_na=False)["text"])
        withheld, given = _withhold(pool, WITHHELD_TEXTS, work / "given.csv", "text")
        return Material(config | {"data": "given.csv"}, withheld, given, withheld, None)
    if workload.kind == "vision":
        labelled = folder / "labelled.csv"
        table = pd.read_csv(labelled)
        scored = [folder / name for name in table["image"]]
        pool = sorted((folder / "unlabelled").iterdir())
        withheld, given = _withhold(pool, WITHHELD_PHOTOS, work / "given.csv", "image")
    else:
        labelled = folder / "labelled.tsv"
        table, unlabelled = (
            pd.read_csv(file, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)
            for file in (labelled, folder / "unlabelled.tsv")
        )
        scored, pool = list(table["sentence"]), list(unlabelled["sentence"])
        withheld, given = _withhold(pool, WITHHELD_TEXTS, work / "given.csv", "sentence")
    config |= {"data": str(labelled), "unlabelled": "given.csv"}
    return Material(config, withheld, given, scored, table["label"].to_numpy())


def _withhold(pool: list[Any], count: int, file: Path, column: str) -> tuple[list[Any], list[Any]]:
    distinct = list(dict.fromkeys(pool))
    shuffled = [distinct[at] for at in np.random.default_rng(0).permutation(len(distinct))]
    pd.DataFrame({column: shuffled[count:]}).to_csv(file, index=False)
    return shuffled[:count], shuffled[count:][:CALIBRATION_ROWS]
