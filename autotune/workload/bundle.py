"""A prepared workload on disk: all that a trial needs, and no user file."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from autotune.runtime.feeds import feeder
from autotune.runtime.manifest import Feed, Interface, longest_text
from autotune.storage import write_json
from autotune.workload import boxes
from autotune.workload.metrics import Outputs, Scoring, Truth

FORMAT = 2
FACTS_FILE = "workload.json"
TRANSFORM_FILE = "transform.pickle"
ONLY_OUTPUT = "output"
LANGUAGE_CALL_ROWS = 8  # each has a score for every word of the vocabulary at every token
SEARCH_ROWS = range(32, 1001)
EXAMPLE_ROWS = 3  # export fixes a size of one
CALIBRATION_SHARE, FEWEST_CALIBRATION_ROWS = 0.1, 16  # of the budget, by the original's speed

Form = Literal["module", "pt2", "onnx"]


def clamp(rows: float, limits: range) -> int:
    return int(min(max(rows, limits[0]), limits[-1]))


def as_argument(inputs: list[Any] | dict[str, np.ndarray]) -> Any:
    """What `predict` takes for these rows."""
    if isinstance(inputs, list):
        return inputs
    arrays = {name: list(a) if a.dtype == object else a for name, a in inputs.items()}
    return arrays if len(arrays) > 1 else next(iter(arrays.values()))


def by_name(result: Any) -> Outputs:
    """What `predict` gave, as arrays to score."""
    if boxes.are_boxes(result):
        return {ONLY_OUTPUT: boxes.detections(result)}
    named = result if isinstance(result, Mapping) else {ONLY_OUTPUT: result}
    return {str(name): np.asarray(each) for name, each in named.items()}


def _log_probabilities(logits: np.ndarray, following: np.ndarray) -> Outputs:
    """Of the token that follows, and of the likeliest: all logits would not fit in memory."""
    logits = logits - logits.max(axis=1, keepdims=True)
    chosen = logits[np.arange(len(logits)), following]
    likeliest = -np.log(np.exp(logits, out=logits).sum(axis=1))
    return {ONLY_OUTPUT: chosen + likeliest, "likeliest token": likeliest}


class _Uneven:
    """Rows of several shapes, read one at a time."""

    def __init__(self, file: Path) -> None:
        self._arrays = np.load(file)

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, rows: list[int]) -> np.ndarray:
        return np.fromiter((self._arrays[f"arr_{row}"] for row in rows), object, len(rows))


class Part:
    """Preprocessed rows, with their labels and the original's outputs."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __reduce__(self) -> tuple[type["Part"], tuple[Path]]:
        return Part, (self.folder,)

    def __len__(self) -> int:
        rows = self._rows
        return len(rows) if isinstance(rows, list) else len(next(iter(rows.values())))

    def save_inputs(self, inputs: list[Any] | dict[str, np.ndarray]) -> None:
        self.folder.mkdir()
        if isinstance(inputs, list):
            write_json(self.folder / "texts.json", inputs)
            return
        write_json(self.folder / "names.json", list(inputs))
        for position, array in enumerate(inputs.values()):
            if array.dtype == object:
                np.savez(self.folder / f"input-{position}.npz", *array)
            else:
                np.save(self.folder / f"input-{position}.npy", array)

    def save_scored_tokens(self, mask: np.ndarray, following: np.ndarray | None = None) -> None:
        """A language model is scored on the tokens `following` those."""
        np.save(self.folder / "tokens.npy", mask)
        if following is not None:
            np.save(self.folder / "following.npy", following)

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
        return as_argument({name: np.asarray(each[wrapped]) for name, each in self._rows.items()})

    def collect(
        self, predict: Callable[[Any], Any], call_rows: int, span: Sequence[int] | None = None
    ) -> Outputs:
        """The outputs of all rows, or of a `span` of them, asked for `call_rows` at a time."""
        span = span or range(len(self))
        files = (self.folder / name for name in ("tokens.npy", "following.npy"))
        mask, following = (np.load(file) if file.exists() else None for file in files)
        call_rows = call_rows if following is None else min(call_rows, LANGUAGE_CALL_ROWS)
        pieces: dict[str, list[np.ndarray]] = {}
        for start in range(0, len(span), call_rows):
            rows = span[start : start + call_rows]
            outputs = by_name(predict(self.inputs(rows)))
            if mask is not None:
                outputs = {name: a[mask[rows, : a.shape[1]]] for name, a in outputs.items()}
                if following is not None:
                    outputs = _log_probabilities(outputs[ONLY_OUTPUT], following[rows][mask[rows]])
            for name, array in outputs.items():
                pieces.setdefault(name, []).append(array)
        return {name: np.concatenate(arrays) for name, arrays in pieces.items()}

    @cached_property
    def _rows(self) -> list[Any] | dict[str, Any]:
        if (texts := self.folder / "texts.json").exists():
            return list(json.loads(texts.read_text()))
        names = json.loads((self.folder / "names.json").read_text())
        files = {name: self.folder / f"input-{at}.npy" for at, name in enumerate(names)}
        return {
            name: np.load(file, mmap_mode="r")
            if file.exists()
            else _Uneven(file.with_suffix(".npz"))
            for name, file in files.items()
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
    row_bytes: int  # as the model gets it; 0 for a text
    output_bytes: int  # of a row
    form: Form
    layers: list[str]  # the notable kinds that it has: convolution, batch norm, layer norm
    linear_share: float  # of the weights, that lie in Linear layers
    weights_mb: float
    row_s: float  # that the original takes, in batches
    can_downsample: bool
    can_cascade: bool
    original_score: float  # on the holdout
    scoring_s: float  # to compute the metric once on the holdout
    sampled: list[str] = field(default_factory=list)  # a sentence for each file that was
    rationed: bool = False  # a longer budget would use more rows
    unheld_keys: list[str] = field(default_factory=list)  # hashes of the rows outside the holdout
    structure: str | None = None  # a hash that versions with other weights share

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
        self.metric_code = folder / "metric"
        self.transform = folder / TRANSFORM_FILE  # from an image to a row, pickled

    @cached_property
    def facts(self) -> Facts:
        fields = json.loads((self.folder / FACTS_FILE).read_text())
        del fields["format"]
        fields.pop("training_key", None)  # of bundles that an earlier release cached
        return Facts(**fields | {"scoring": Scoring(**fields["scoring"])})

    def copied_to(self, folder: Path) -> "Bundle":
        """As another machine sees it, which has the user's metric only from here."""
        copy, scoring = Bundle(folder), self.facts.scoring
        if ".py:" in scoring.metric:
            scoring = replace(scoring, metric=str(copy.metric_code / Path(scoring.metric).name))
        vars(copy)["facts"] = replace(self.facts, scoring=scoring)
        return copy

    def save_facts(self, facts: Facts) -> None:
        write_json(self.folder / FACTS_FILE, {"format": FORMAT, **asdict(facts)})

    @cached_property
    def interface(self) -> Interface:
        return Interface.load(self.original)

    @property
    def longest_text(self) -> int | None:
        return longest_text(self.original) if self.interface.text else None

    def calibration_feeds(self, batch_size: int = 1) -> list[Feed]:
        affordable = int(CALIBRATION_SHARE * self.facts.budget_s / self.facts.row_s)
        count = min(len(self.calibration), max(affordable, FEWEST_CALIBRATION_ROWS))
        return self._feeds(self.calibration.inputs(range(count)), batch_size)

    def example_feed(self) -> Feed:
        """Texts differ in length, to show a mask."""
        rows, text = self.calibration.inputs(range(EXAMPLE_ROWS)), self.interface.text
        if text:
            first = rows[0][0] if text.get("pairs") else rows[0]
            rows = [" ".join(first.split()[:8]) + " and some more words", "a word", "a"]
            rows = [(each, "more") for each in rows] if text.get("pairs") else rows
        feed = self._feeds(rows, EXAMPLE_ROWS)[0]
        if self.interface.batch_limits and len(feed[0]) > 1:
            return feed
        count = min(EXAMPLE_ROWS, *(self.interface.batch_limits or [EXAMPLE_ROWS])[-1:])
        return [each[np.arange(count) % len(each)] for each in feed]

    def _feeds(self, rows: Any, batch_size: int) -> list[Feed]:
        return [feed for _, feed in feeder(self.interface, self.original).stream(rows, batch_size)]
