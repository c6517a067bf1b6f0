"""A model's outputs as a table, written a piece at a time."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from autotune.errors import InputError
from autotune.storage import unfinished_name
from autotune.workload.bundle import ONLY_OUTPUT

Write = Callable[[pa.Table], None]


def table_of(rows: range, named: dict[str, Any], outputs: Any) -> pa.Table:
    if isinstance(outputs, list) and outputs and isinstance(outputs[0], Mapping):
        outputs = {name: [each[name] for each in outputs] for name in outputs[0]}
    outputs = outputs if isinstance(outputs, Mapping) else {ONLY_OUTPUT: outputs}
    return pa.table(
        {"row": np.array(rows), **named} | {str(n): _column(v) for n, v in outputs.items()}
    )


def _column(values: Any) -> pa.Array:
    if hasattr(values, "__array__") and (array := np.asarray(values)).dtype.kind in "biuf":
        return _nested(array, pa.array(array.ravel()))
    if all(isinstance(each, np.ndarray) and each.ndim for each in values):
        # With the arrays' own type, which rows that are all empty would not show.
        offsets = np.cumsum([0, *map(len, values)])
        return pa.ListArray.from_arrays(offsets, _column(np.concatenate(values)))
    return pa.array([each.tolist() if hasattr(each, "tolist") else each for each in values])


def _nested(array: np.ndarray, column: pa.Array) -> pa.Array:
    for axis in reversed(range(1, array.ndim)):
        count = int(np.prod(array.shape[:axis]))
        column = pa.ListArray.from_arrays(np.arange(count + 1) * array.shape[axis], column)
    return column


@contextlib.contextmanager
def writer(path: Path) -> Iterator[Write]:
    """The file appears whole or not at all."""
    if (form := _FORMS.get(path.suffix.lower())) is None:
        raise InputError(f"--out must end in {', '.join(_FORMS)}, not {path.name}.")
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(unfinished_name(path.name))
    try:
        with unfinished.open("wb") as file, form(file) as write:
            yield write
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextlib.contextmanager
def _by_arrow(file: BinaryIO, kind: Any, shaped: Callable[[pa.Table], pa.Table]) -> Iterator[Write]:
    opened: list[Any] = []

    def write(table: pa.Table) -> None:
        table = shaped(table)
        opened[:] = opened or [kind(file, table.schema), table.schema]
        if table.schema.names != opened[1].names:
            raise InputError("The outputs' width varies from row to row. Write .parquet or .jsonl.")
        opened[0].write_table(table.cast(opened[1]))

    try:
        yield write
    finally:
        if opened:
            opened[0].close()


def _flat(table: pa.Table) -> pa.Table:
    """A column for each score."""
    columns = {}
    for name, column in zip(table.column_names, table.combine_chunks().columns, strict=True):
        if pa.types.is_string(column.type):  # a spreadsheet would run these
            columns[name] = pc.replace_substring_regex(column, r"^([=+\-@\t\r])", r"'\1")
        elif not pa.types.is_nested(column.type):
            columns[name] = column
        elif pa.types.is_list(column.type) and not pa.types.is_nested(column.type.value_type):
            lengths = pc.unique(pc.list_value_length(column)).to_pylist()
            if len(lengths) > 1:
                raise InputError(
                    "The outputs' width varies from row to row. Write .parquet or .jsonl."
                )
            split = pa.table(
                {f"{name}_{at}": pc.list_element(column, at) for at in range(lengths[0])}
            )
            columns |= dict(zip(split.column_names, _flat(split).columns, strict=True))
        else:
            raise InputError(
                f"`{name}` has too many axes for a CSV file. Write .parquet or .jsonl."
            )
    return pa.table(columns)


@contextlib.contextmanager
def _json_lines(file: BinaryIO) -> Iterator[Write]:
    yield lambda table: file.writelines(f"{json.dumps(e)}\n".encode() for e in table.to_pylist())


_FORMS: dict[str, Callable[[BinaryIO], contextlib.AbstractContextManager[Write]]] = {
    ".parquet": lambda file: _by_arrow(file, pyarrow.parquet.ParquetWriter, lambda table: table),
    ".csv": lambda file: _by_arrow(file, pyarrow.csv.CSVWriter, _flat),
    ".jsonl": _json_lines,
}
