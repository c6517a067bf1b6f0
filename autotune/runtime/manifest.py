"""The JSON files of an artifact: what the model takes and gives, and how to run it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

FORMAT = 1
INTERFACE_FILE = "interface.json"
SETTINGS_FILE = "settings.json"
TOKENIZER_FILE = "tokenizer.json"
ESCALATION_FILE = "escalation.json"
FALLBACK_FOLDER = "fallback"
TOKEN_AXIS = -1


@dataclass(frozen=True)
class Tensor:
    name: str
    dtype: str
    shape: list[int]  # of one row; TOKEN_AXIS stands for the length of a text

    @property
    def per_token(self) -> bool:
        return self.shape[:1] == [TOKEN_AXIS]


@dataclass(frozen=True)
class Interface:
    inputs: list[Tensor]
    outputs: list[Tensor]
    named_outputs: bool = False  # predict returns a dict
    columns: list[str] | None = None  # the table columns that make up a single input
    text: dict[str, Any] | None = None  # padding values and prompt of a text model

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


def _write(path: Path, content: Interface | Settings | Escalation) -> None:
    path.write_text(json.dumps({"format": FORMAT, **asdict(content)}, indent=1))


def _read(path: Path) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(path.read_text())
    if (found := fields.pop("format")) != FORMAT:
        raise ValueError(f"{path} has format {found}; this code reads format {FORMAT}.")
    return fields
