"""Tables of text, numbers or image paths."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from autotune.errors import InputError, as_input_error
from autotune.phrases import listing
from autotune.workload.data import frames
from autotune.workload.data.rows import (
    IMAGE_SUFFIXES,
    Rows,
    Wanted,
    canonical,
    find,
    find_roles,
)

_USUAL_HEADERS = ("label", "labels", "text", "sentence", "image")
_ROW_NUMBER_HEADER = re.compile(r"|unnamed: \d+|index level \d+")
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_table(path: Path, wanted: Wanted) -> Rows:
    table, total = frames.sample(_chunks(path, wanted))
    if table.empty:
        raise InputError(f"{path} has no rows.")
    return replace(_rows(table, path, wanted), total=total)


def stream_table(path: Path, wanted: Wanted) -> Iterator[Rows]:
    """Every row's inputs, from the columns that the first rows show."""
    for table in _chunks(path, wanted):
        yield (rows := _rows(table, path, wanted))
        wanted = replace(wanted, inputs=rows.columns, text=rows.texts is not None)


def _chunks(path: Path, wanted: Wanted) -> Iterator[pd.DataFrame]:
    named = [name for name in (*wanted.labels, wanted.group, *(wanted.inputs or ())) if name]
    return frames.READERS[path.suffix.lower()](path, [*_USUAL_HEADERS, *named])


def _rows(table: pd.DataFrame, path: Path, wanted: Wanted) -> Rows:
    if path.suffix.lower() == ".txt":
        return Rows(str(path), texts=list(table["text"]))
    table = _without_nameless_columns(table, path)
    names, labels, group = find_roles(list(table.columns), wanted, str(path))
    rows, labels = Rows(str(path)), labels if wanted.reads_labels else []
    if len(labels) > 1:
        rows.labels = np.column_stack([_numbers(table[name], path) for name in labels])
    elif labels:
        rows.labels = _labels(table[labels[0]], path)
    if group:
        rows.groups = [str(value).strip() for value in _complete(table[group], path)]
    pictures = [name for name in names if _holds_image_paths(table[name])]
    wordy = [name for name in names if wanted.text is not False and _holds_text(table[name])]
    is_text = wanted.text or bool(wordy and not pictures)
    if is_text and len(wanted.inputs or ()) == 2:
        rows.columns = names
        rows.texts = list(zip(*(_texts(table[name], path) for name in names), strict=True))
    elif is_text:
        rows.columns = [_only(wordy or names, path, "text")]
        rows.texts = _texts(table[rows.columns[0]], path)
    elif pictures:
        rows.columns = [_only(pictures, path, "images")]
        rows.images = list(_image_paths(table[rows.columns[0]], path))
    else:
        if all(_to_numbers(pd.Series(names)).notna()) and names != list(
            map(str, range(len(names)))
        ):
            raise InputError(
                f"{path} starts with numbers. Add a header row that names its columns."
            )
        rows.columns = names
        rows.arrays = _arrays(table[names], wanted, path)
    return rows


def _without_nameless_columns(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Drops the row numbers that pandas leaves and the empty columns that spreadsheets do."""
    keep: list[int] = []
    for position, name in enumerate(table.columns):
        nameless = _ROW_NUMBER_HEADER.fullmatch(canonical(name))
        if nameless and not name and position > 0 and not _blank(table.iloc[:, position]).all():
            values = table.iloc[:, position]
            if keep or not values.is_unique:
                raise InputError(f"{path}: column {position + 1} holds values but has no name.")
        if not nameless:
            keep.append(position)
    table = table.iloc[:, keep]
    if table.columns.has_duplicates:
        repeated = table.columns[table.columns.duplicated()][0]
        raise InputError(f"{path} has two columns named `{repeated}`.")
    return table


def _only(names: list[str], path: Path, content: str) -> str:
    if len(names) > 1:
        raise InputError(
            f"{path}: any of {listing(names)} could hold the {content}. "
            f"Set `inputs:` to the one that does{' or to a pair' * (content == 'text')}, "
            "and `label:` if one holds labels."
        )
    return names[0]


def _blank(column: pd.Series) -> pd.Series:
    return column.isna() | column.map(lambda value: isinstance(value, str) and not value.strip())


def _refuse_any(bad: pd.Series, column: pd.Series, path: Path, problem: str) -> None:
    if bad.any():
        line = bad.idxmax()
        place = "row" if path.suffix.lower() == ".parquet" else "line"
        problem = problem.format(repr(column[line])[:60])
        raise InputError(f"{path}, {place} {line}, column `{column.name}`: {problem}")


def _complete(column: pd.Series, path: Path) -> pd.Series:
    _refuse_any(_blank(column), column, path, "the value is missing.")
    return column


def _labels(column: pd.Series, path: Path) -> list[Any]:
    _refuse_any(_blank(column), column, path, "no label. Move such rows to an `unlabelled` file.")
    numbers = _to_numbers(column)
    return list(numbers if numbers.notna().all() else column)


def _holds_text(column: pd.Series) -> bool:
    sample = column.head(200)
    if isinstance(first := sample.iloc[0], list | np.ndarray):
        return any(isinstance(each, str) for each in first)
    return bool((_to_numbers(sample).isna() & ~_blank(sample)).any())


def _texts(column: pd.Series, path: Path) -> list[str]:
    _refuse_any(column.isna(), column, path, "the text is missing.")
    if _blank(column).all():
        raise InputError(f"{path}: the column `{column.name}` holds no text.")
    # A list holds the words of a sentence, as token-classification sets store them.
    return [" ".join(text) if isinstance(text, list | np.ndarray) else str(text) for text in column]


def _holds_image_paths(column: pd.Series) -> bool:
    return any(str(value).strip().lower().endswith(IMAGE_SUFFIXES) for value in column.head(20))


def _image_paths(column: pd.Series, path: Path) -> pd.Series:
    files = _complete(column, path).map(lambda name: path.parent / name.strip().replace("\\", "/"))
    _refuse_any(~files.map(Path.is_file), column, path, "there is no image {}.")
    return files


def _to_numbers(column: pd.Series) -> pd.Series:
    """NaN where a value is no number."""
    if column.dtype.kind in "iuf":
        return column
    with contextlib.suppress(ValueError, TypeError):  # plain numbers, ten times as fast
        return pd.Series(
            pyarrow.array(column, pyarrow.string()).cast(_plain_type(column)), column.index
        )
    words = column.map(str).str.strip()
    numbers = pd.to_numeric(words, errors="coerce")
    if numbers.notna().all():
        return numbers
    commas = words.str.fullmatch(_DECIMAL_COMMA)
    # 1,234 alone could be a thousand; one value such as 0,5 settles the column.
    if (commas & ~words.str.fullmatch(_THOUSANDS)).any() and not words.str.contains(
        ".", regex=False
    ).any():
        words = words.str.replace(",", ".")
    truths = {"true": "1", "false": "0"}
    return pd.to_numeric(
        words.str.lower().replace(truths).str.replace("\u2212", "-"), errors="coerce"
    )


def _plain_type(column: pd.Series) -> str:
    return (
        "int64" if all(str(each).lstrip("-").isdigit() for each in column.head(50)) else "float64"
    )


def _numbers(column: pd.Series, path: Path) -> np.ndarray:
    if isinstance(column.iloc[0], list | np.ndarray):
        with as_input_error(f"{path}: the lists in `{column.name}` must be numbers, equally many"):
            array = np.array([np.asarray(each).tolist() for each in column])
            return array if array.dtype.kind in "biuf" else array.astype(float)
    numbers = _to_numbers(column)
    if (unclear := ~np.isfinite(numbers)).any():
        advice = "Write it plainly, or set `label:` or `inputs:` if this column is no input."
        _refuse_any(unclear, _complete(column, path), path, "{} is not a clear number. " + advice)
    return np.asarray(numbers)


def _arrays(table: pd.DataFrame, wanted: Wanted, path: Path) -> dict[str, np.ndarray]:
    columns = {name: _numbers(table[name], path) for name in table.columns}
    one_an_argument = len(columns) > 1 and all(
        find(name, wanted.arguments, str(path), required=False) for name in columns
    )
    if one_an_argument or (len(columns) == 1 and next(iter(columns.values())).ndim > 1):
        return columns
    return {"features": np.column_stack(list(columns.values())).astype(np.float64)}
