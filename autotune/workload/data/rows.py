"""Data as it was read, before the model's preprocessing."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from autotune.errors import InputError, as_input_error
from autotune.phrases import listing
from autotune.storage import digest

MAX_ROWS, MAX_BYTES = 5_000_000, 4_000_000_000  # of a file that is read whole
MAX_TABLE_BYTES = 100_000_000_000
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm")

# Texts or pairs of them, or arrays by argument name. Rows of several shapes are an array of objects.
Inputs = list[Any] | dict[str, np.ndarray]


@dataclass(frozen=True)
class Wanted:
    """What to look for in a data file."""

    arguments: Sequence[str] = ()  # of the model's forward
    required_arguments: int = 1
    text: bool | None = False  # None: a `preprocess` function takes whatever there is
    inputs: Sequence[str] | None = None
    labels: Sequence[str] = ()
    group: str | None = None
    label_required: bool = False
    group_required: bool = False
    reads_labels: bool = True


@dataclass(frozen=True)
class Carried:
    """An image file, for a machine that does not have it."""

    path: str
    content: bytes

    def read_bytes(self) -> bytes:
        return self.content

    def __str__(self) -> str:
        return self.path


@dataclass
class Rows:
    origin: str
    texts: list[Any] | None = None
    images: list[Any] | None = None  # each a Path, a Carried file or a PIL image
    arrays: dict[str, np.ndarray] | None = None
    labels: Sequence[Any] | np.ndarray | None = None
    groups: Sequence[Any] | np.ndarray | None = None
    columns: list[str] = field(default_factory=list)  # the table columns that the inputs came from
    row_s: float = 0.0  # that a dataset took to give a row
    total: int = 0  # more than it holds, if it is a sample

    def __len__(self) -> int:
        return len(
            next(iter(self.arrays.values())) if self.arrays else self.texts or self.images or ()
        )

    def keys(self) -> list[str]:
        """A hash of each row's input, the same for duplicates."""
        if self.texts is not None:
            texts = (text if isinstance(text, str) else "\0".join(text) for text in self.texts)
            return [digest(" ".join(text.lower().split()).encode()) for text in texts]
        if self.images is not None:
            return [
                digest(image.read_bytes() if isinstance(image, Path) else image.tobytes())
                for image in self.images
            ]
        assert self.arrays is not None
        arrays = self.arrays.values()
        return [
            digest(b"".join(each[row].tobytes() for each in arrays)) for row in range(len(self))
        ]

    def take(self, indices: Sequence[int], transform: Callable[[Any], Any] | None) -> Inputs:
        if self.texts is not None:
            return [self.texts[index] for index in indices]
        if self.arrays is not None:
            return {name: array[list(indices)] for name, array in self.arrays.items()}
        assert self.images is not None
        if transform is None:
            raise InputError(
                f"{self.origin} holds images, but the model has no transform for them. Set "
                "`preprocess`, or a `transform` attribute on the model."
            )
        pixels = [_preprocess(self.images[index], transform) for index in indices]
        return {"image": stacked(pixels, uneven=transform is untouched)}


def untouched(image: Image.Image) -> Image.Image:
    """The transform where the served model prepares its images itself, from a list."""
    return image


def stacked(rows: Sequence[np.ndarray], uneven: bool = False) -> np.ndarray:
    if not uneven and len({np.shape(row) for row in rows}) == 1:
        return np.asarray(rows)
    return np.fromiter(map(np.asarray, rows), object, len(rows))


def _preprocess(image: Any, transform: Callable[[Any], Any]) -> np.ndarray:
    with as_input_error(f"Could not read the image {image}"):
        opened = (
            image if isinstance(image, Image.Image) else Image.open(io.BytesIO(image.read_bytes()))
        )
        return np.asarray(transform(ImageOps.exif_transpose(opened).convert("RGB")))


def canonical(name: Any) -> str:
    """A column or class name without its case and stray spaces."""
    return " ".join(str(name).replace("_", " ").split()).casefold()


def find(name: str, available: Sequence[str], origin: str, required: bool = True) -> str | None:
    """The column or array that the user means by `name`."""
    if name in available:
        return name
    matches = [each for each in available if canonical(each) == canonical(name)]
    if len(matches) > 1:
        raise InputError(f"{origin}: `{name}` could mean any of {listing(matches)}.")
    if not matches and required:
        raise InputError(f"{origin} has no `{name}`. It has {listing(available)}.")
    return matches[0] if matches else None


def find_roles(
    available: Sequence[str], wanted: Wanted, origin: str
) -> tuple[list[str], list[str], str | None]:
    """The names of the inputs (or of all that could be), the labels and the groups."""
    found = (
        find(name, available, origin, wanted.label_required) for name in wanted.labels or ["label"]
    )
    labels = list(filter(None, found))
    if not labels and not wanted.labels:
        labels = list(filter(None, [find("labels", available, origin, required=False)]))
    group = wanted.group and find(wanted.group, available, origin, wanted.group_required)
    if wanted.inputs:
        inputs = [str(find(name, available, origin)) for name in wanted.inputs]
    else:
        inputs = [name for name in available if name not in (*labels, group)]
    if not inputs:
        raise InputError(f"{origin} has no inputs, only {listing(available)}.")
    return inputs, labels, group


def refuse_oversize(origin: str, rows: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS or size > MAX_BYTES:
        raise InputError(
            f"{origin} is over the limit of {MAX_ROWS:,} rows or {MAX_BYTES // 10**9} GB. "
            "Give a random sample: a few thousand rows are enough."
        )
