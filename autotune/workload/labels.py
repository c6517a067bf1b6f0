"""Users' labels -> what the model's outputs are compared with."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from autotune.errors import InputError, as_input_error
from autotune.phrases import listing
from autotune.workload import boxes
from autotune.workload.data.rows import canonical

UNSCORED = -100  # the usual mark of a token without a label
_SEPARATOR = re.compile(r"[;|]")


def are_label_sets(labels: Sequence[Any], width: int) -> bool:
    """Whether a row may have several: as lists of names, as `a;b`, or as ones and zeros."""
    if isinstance(labels[0], str):
        return any(_SEPARATOR.search(str(each)) for each in labels)
    if not np.ndim(labels[0]):
        return False
    if any(isinstance(name, str) for row in labels for name in row):
        return True
    array = as_values(labels)
    return (
        array.shape[1] == width > 1 and bool(np.isin(array, (0, 1)).all()) and not _one_hot(array)
    )


def label_marks(labels: Sequence[Any], names: list[list[str]], width: int) -> np.ndarray:
    """As ones and zeros."""
    if all(np.shape(row) == (width,) and set(row) <= {0, 1} for row in labels):
        return np.asarray(labels, np.int64)
    sets = [list(row) if np.ndim(row) else _SEPARATOR.split(_spelling(row)) for row in labels]
    marks = np.zeros((len(sets), width), np.int64)
    rows = np.repeat(np.arange(len(sets)), list(map(len, sets)))
    marks[rows, class_indices([name for row in sets for name in row], names, width)] = 1
    return marks


def object_tables(labels: Sequence[Any], names: list[list[str]]) -> np.ndarray:
    """Categories are matched by name, or for a model without class names by number."""
    if not all(isinstance(each, Mapping) and {"boxes", "labels"} <= each.keys() for each in labels):
        raise InputError("A detector's labels must be COCO's, or dicts of `boxes` and `labels`.")
    spelled = [name for each in labels for name in each.get("names", ())]
    by_name = {}
    if names and spelled and all(spelled) and not _are_nameless(_class_by_name(names)):
        distinct = sorted(set(spelled))
        by_name = dict(zip(distinct, _match(distinct, names, len(names)), strict=True))
    tables = []
    for each in labels:
        classes = [by_name[name] for name in each["names"]] if by_name else each["labels"]
        weights = np.where(each.get("iscrowd", np.zeros(len(classes))), boxes.CROWD, 1)
        corners = np.asarray(each["boxes"]).reshape(-1, 4)
        tables.append(np.column_stack([corners, weights, np.asarray(classes)]))
    return boxes.padded(tables, max(map(len, tables)))


def are_classes(labels: Sequence[Any], width: int) -> bool:
    """Whether these labels name classes of an output this wide, rather than give its values."""
    if isinstance(labels[0], str):
        return True
    array = as_values(labels)
    if array.shape[1] > 1:
        return array.shape[1] == width and _one_hot(array)
    return width > 1 or bool(np.isin(array, (0, 1)).all())


def as_values(labels: Sequence[Any]) -> np.ndarray:
    with as_input_error("The labels must be class names, or equally many numbers a row"):
        array = np.asarray(labels, np.float64).reshape(len(labels), -1)
    if not np.isfinite(array).all():
        raise InputError("Some labels are missing. Move those rows to an `unlabelled` file.")
    return array


def class_indices(labels: Sequence[Any], names: list[list[str]], classes: int) -> np.ndarray:
    """Match labels to the model's own class names, or read them as indices."""
    if np.ndim(labels[0]):
        array = as_values(labels)
        if array.shape[1] > 1 and not (array.shape[1] == classes and _one_hot(array)):
            raise InputError(
                f"The model gives one of {classes} classes, but a row has many labels."
            )
        labels = (array.argmax(axis=1) if array.shape[1] > 1 else array[:, 0]).tolist()
    codes, distinct = pd.factorize(np.array([_spelling(label) for label in labels], dtype=object))
    return np.array(_match(list(distinct), names, classes))[codes]


def _match(spellings: list[str], names: list[list[str]], classes: int) -> list[int]:
    known = _class_by_name(names)
    if all(canonical(each) in known for each in spellings):
        return [known[canonical(each)] for each in spellings]
    if all(re.fullmatch(r"-?\d+(\.\d+)?", each) for each in spellings):
        if outside := [each for each in spellings if not each.isdigit() or int(each) >= classes]:
            raise InputError(
                f"The labels do not fit the model: it has classes 0 to {classes - 1}, "
                f"but the data has {listing(outside)}."
            )
        return [int(each) for each in spellings]
    if not _are_nameless(known):
        unknown = [each for each in spellings if canonical(each) not in known]
        raise InputError(
            f"The labels do not fit the model: it has no class {listing(unknown, 4)}. "
            f"Its classes are {listing([each[0] for each in names])}."
        )
    # A model without class names: sorted order, as ImageFolder and LabelEncoder assign it.
    order = [canonical(each) for each in sorted(spellings)]
    if len(set(order)) < len(order):  # the case varies within a class, so it tells no order
        order = sorted(set(order))
    if len(order) != classes:
        raise InputError(
            f"The labels do not fit the model: it has {classes} unnamed classes, and the data "
            f"has {len(order)} names ({listing(order, 4)}). Give the labels as class indices."
        )
    return [order.index(canonical(each)) for each in spellings]


def _are_nameless(known: dict[str, int]) -> bool:
    return all(re.fullmatch(r"label \d+", name) for name in known)


def _class_by_name(names: list[list[str]]) -> dict[str, int]:
    """Leaves out a spelling that two classes share, unless it is one's main name."""
    known: dict[str, int] = {}
    for depth in (None, 1):
        owners: dict[str, set[int]] = {}
        for index, spellings in enumerate(names):
            for spelling in spellings[:depth]:
                owners.setdefault(canonical(spelling), set()).add(index)
        known |= {name: found.pop() for name, found in owners.items() if len(found) == 1}
    return known


def _spelling(label: Any) -> str:
    if isinstance(label, str):
        return label.strip()
    return str(int(label)) if float(label).is_integer() else str(label)


def _one_hot(array: np.ndarray) -> bool:
    return bool(np.isin(array, (0, 1)).all() and (array.sum(axis=1) == 1).all())


def word_classes(
    texts: list[str], labels: Sequence[Any], names: list[list[str]], classes: int
) -> list[np.ndarray]:
    """A token classifier's labels: one tag a word, as a list or separated by spaces."""
    tags = [
        list(each) if isinstance(each, list | np.ndarray) else _spelling(each).split()
        for each in labels
    ]
    for text, row in zip(texts, tags, strict=True):
        if len(row) != len(text.split()):
            raise InputError(
                f"The labels do not fit the model, which tags each word: {text[:40]!r} has "
                f"{len(text.split())} words and {len(row)} tags."
            )
    indices = class_indices([tag for row in tags for tag in row], names, classes)
    return np.split(indices, np.cumsum([len(row) for row in tags])[:-1])


def token_classes(text: str, encoding: Any, words: np.ndarray) -> np.ndarray:
    """Each word's class on its first token."""
    classes = np.full(len(encoding), UNSCORED)
    for word, label in zip(re.finditer(r"\S+", text), words, strict=True):
        if (token := encoding.char_to_token(word.start())) is not None:
            classes[token] = label
    return classes
