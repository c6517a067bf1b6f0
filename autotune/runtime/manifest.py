"""The JSON files of an artifact: what the model takes and gives, and how to run it."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

Feed = list[np.ndarray]  # a batch of each input

FORMAT = 1
INTERFACE_FILE = "interface.json"
SETTINGS_FILE = "settings.json"
TOKENIZER_FILE = "tokenizer.json"
ESCALATION_FILE = "escalation.json"
FALLBACK_FOLDER = "fallback"
FUNCTIONS_FOLDER = "functions"
PARTS_FOLDER = "parts"
ANY_SIZE = -1


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: list[int]  # of one row; ANY_SIZE stands for a text's length or an image's side

    @property
    def varies(self) -> bool:
        return ANY_SIZE in self.shape

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            wanted in (size, ANY_SIZE) for wanted, size in zip(self.shape, shape, strict=True)
        )


@dataclass(frozen=True)
class Interface:
    inputs: list[Tensor]
    outputs: list[Tensor]
    named_outputs: bool = False  # predict returns a dict
    columns: list[str] | None = None  # the table columns that make up a single input
    text: dict[str, Any] | None = None  # padding values and prompt of a text model
    # The repr is hashed into a registered model's source, so these stay out of it.
    omitted: list[str] = field(default_factory=list, repr=False)  # arguments that the data lacked
    batch_limits: list[int] | None = field(default=None, repr=False)  # of an exported graph
    # A list with an entry a row. The engine gives them joined, and last their lengths.
    listed_outputs: bool = field(default=False, repr=False)
    detector: dict[str, Any] | None = field(default=None, repr=False)  # see detector.Detector
    postprocess: dict[str, bool] | None = field(default=None, repr=False)  # takes_inputs, scored

    @property
    def input_shapes(self) -> list[list[int]]:
        """Of a batch."""
        least, most = self.batch_limits or (1, ANY_SIZE)
        return [[most if least == most else ANY_SIZE, *tensor.shape] for tensor in self.inputs]

    def save(self, folder: Path) -> None:
        _write(folder / INTERFACE_FILE, self)

    @classmethod
    def load(cls, folder: Path) -> "Interface":
        fields = _read(folder / INTERFACE_FILE)
        for side in ("inputs", "outputs"):
            fields[side] = [Tensor(**tensor) for tensor in fields[side]]
        return cls(**fields)


@dataclass(frozen=True)
class Settings:
    runtime: str = "torch"
    device: str = "cpu"
    precision: str = "fp32"
    fusion: bool = False
    batch_size: int = 1  # the size that was tuned
    max_batch_size: int = 32  # larger calls are split
    threads: int = 1
    streams: int = 1
    needs_vnni: bool = False
    launch: str = "plain"
    options: tuple[str, ...] = ()

    def save(self, folder: Path) -> None:
        _write(folder / SETTINGS_FILE, self)

    @classmethod
    def load(cls, folder: Path) -> "Settings":
        return cls(**_read(folder / SETTINGS_FILE))


@dataclass(frozen=True)
class Escalation:
    """A cascade's rule, and how its second stage, if it has one, differs from the first."""

    form: str  # of the scores: logits, probabilities or log_probabilities
    scale: float  # brings the first stage's logits to the original's confidence
    threshold: float | None = None
    least_margin: float = 0.0
    precision: str = "fp32"
    fusion: bool = False

    def save(self, folder: Path) -> None:
        _write(folder / ESCALATION_FILE, self)

    @classmethod
    def load(cls, folder: Path) -> "Escalation":
        return cls(**_read(folder / ESCALATION_FILE))


def common_shape(shapes: Iterable[Sequence[int]]) -> list[int]:
    return [sizes[0] if len(set(sizes)) == 1 else ANY_SIZE for sizes in zip(*shapes, strict=True)]


def longest_text(folder: Path) -> int:
    """In tokens."""
    return int(json.loads((folder / TOKENIZER_FILE).read_bytes())["truncation"]["max_length"])


def _write(path: Path, content: Interface | Settings | Escalation) -> None:
    path.write_text(json.dumps({"format": FORMAT, **asdict(content)}, indent=1))


def _read(path: Path) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(path.read_text())
    if (found := fields.pop("format")) != FORMAT:
        raise ValueError(f"{path} has format {found}; this code reads format {FORMAT}.")
    return fields
