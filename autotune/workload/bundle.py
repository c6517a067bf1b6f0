"""A prepared workload on disk: all that a trial needs, and no user file."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from autotune.runtime.feeds import Feed, feeder
from autotune.runtime.manifest import Interface
from autotune.storage import write_json
from autotune.workload.metrics import Outputs, Scoring, Truth

FORMAT = 1
FACTS_FILE = "workload.json"
ONLY_OUTPUT = "output"


def clamp(rows: float, limits: range) -> int:
    return int(min(max(rows, limits[0]), limits[-1]))


class Part:
    """Preprocessed rows, with their labels and the original's outputs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __reduce__(self) -> tuple[type["Part"], tuple[Path]]:
        return Part, (self.folder,)

    def __len__(self) -> int:
        rows = self._rows
        return len(rows) if isinstance(rows, list) else len(next(iter(rows.values())))

    def save_inputs(self, inputs: list[str] | dict[str, np.ndarray]) -> None:
        self.folder.mkdir()
        if isinstance(inputs, list):
            write_json(self.folder / "texts.json", inputs)
            return
        write_json(self.folder / "names.json", list(inputs))
        for position, array in enumerate(inputs.values()):
            np.save(self.folder / f"input-{position}.npy", array)

    def save_scored_tokens(self, mask: np.ndarray) -> None:
        np.save(self.folder / "tokens.npy", mask)

    def save_truth(self, truth: Truth) -> None:
        arrays: dict[str, Any] = {f"reference/{name}": a for name, a in truth.reference.items()}
        if truth.labels is not None:
            arrays["labels"] = truth.labels
        np.savez(self.folder / "truth.npz", units=truth.units, **arrays)

    def truth(self) -> Truth:
        with np.load(self.folder / "truth.npz") as arrays:
            reference = {
                name.removeprefix("reference/"): arrays[name]
                for name in arrays
                if name.startswith("reference/")
            }
            return Truth(reference, arrays.get("labels"), arrays["units"])

    def inputs(self, indices: Sequence[int]) -> Any:
        """What `predict` takes for these rows. Indices wrap around."""
        wrapped = [index % len(self) for index in indices]
        if isinstance(self._rows, list):
            return [self._rows[index] for index in wrapped]
        arrays = {name: np.asarray(array[wrapped]) for name, array in self._rows.items()}
        return arrays if len(arrays) > 1 else next(iter(arrays.values()))

    def collect(self, predict: Callable[[Any], Any], call_rows: int) -> Outputs:
        """The outputs of all rows, asked for `call_rows` at a time."""
        mask_file = self.folder / "tokens.npy"
        mask = np.load(mask_file) if mask_file.exists() else None
        pieces: dict[str, list[np.ndarray]] = {}
        for start in range(0, len(self), call_rows):
            rows = range(start, min(start + call_rows, len(self)))
            result = predict(self.inputs(rows))
            for name, array in (
                result if isinstance(result, dict) else {ONLY_OUTPUT: result}
            ).items():
                scored = array if mask is None else array[mask[rows, : array.shape[1]]]
                pieces.setdefault(name, []).append(scored)
        return {name: np.concatenate(arrays) for name, arrays in pieces.items()}

    @cached_property
    def _rows(self) -> list[str] | dict[str, np.ndarray]:
        if (texts := self.folder / "texts.json").exists():
            return list(json.loads(texts.read_text()))
        names = json.loads((self.folder / "names.json").read_text())
        return {
            name: np.load(self.folder / f"input-{position}.npy", mmap_mode="r")
            for position, name in enumerate(names)
        }


@dataclass(frozen=True)
class Facts:
    source: str  # hash of the weights, code, preprocessing, data and split
    holdout_key: str  # hash of the holdout's rows and labels alone
    scoring: Scoring
    labelled: bool  # the holdout is
    search_labelled: bool
    rows: dict[str, int]  # of each part
    holdout_available: int  # more than the part has, if the budget was short
    budget_s: float  # which the parts were sized for
    row_bytes: int
    linear_share: float  # of the weights, that lie in Linear layers
    weights_mb: float
    row_s: float  # that the original takes, in batches
    can_downsample: bool
    can_cascade: bool
    original_score: float  # on the holdout
    scoring_s: float  # to compute the metric once on the holdout

    @property
    def mostly_linear(self) -> bool:
        return self.linear_share > 0.5


class Bundle:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.original = folder / "original"  # the model as an eager artifact
        self.calibration = Part(folder / "calibration")
        self.training = Part(folder / "training")  # those rows, and all that search does not use
        self.search = Part(folder / "search")
        self.holdout = Part(folder / "holdout")
        self.probes = Part(folder / "probes")  # a few holdout rows, and texts of odd lengths

    @cached_property
    def facts(self) -> Facts:
        fields = json.loads((self.folder / FACTS_FILE).read_text())
        del fields["format"]
        return Facts(**fields | {"scoring": Scoring(**fields["scoring"])})

    def save_facts(self, facts: Facts) -> None:
        write_json(self.folder / FACTS_FILE, {"format": FORMAT, **asdict(facts)})

    @cached_property
    def interface(self) -> Interface:
        return Interface.load(self.original)

    def calibration_feeds(self, batch_size: int = 1) -> list[Feed]:
        rows = self.calibration.inputs(range(len(self.calibration)))
        return [feed for _, feed in feeder(self.interface, self.original).batches(rows, batch_size)]

    def example_feed(self) -> Feed:
        """Three rows, since export fixes a size of one. Texts differ in length, to show a mask."""
        rows = self.calibration.inputs(range(3))
        if isinstance(rows, list):
            rows = [" ".join(rows[0].split()[:8]) + " and some more words", "a word", "a"]
        return feeder(self.interface, self.original).batches(rows, 3)[0][1]
