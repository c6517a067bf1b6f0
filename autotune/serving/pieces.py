"""A data file as pieces of about a second's work, and what a worker does with each."""

import contextlib
import io
import pickle
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from autotune.errors import InputError, as_input_error
from autotune.host.tether import scratch_folder
from autotune.measure.server import load_packaged
from autotune.runtime.manifest import FUNCTIONS_FOLDER, Interface, Settings
from autotune.serving import tables
from autotune.workload.bundle import TRANSFORM_FILE, as_argument
from autotune.workload.data import stream_data
from autotune.workload.data.rows import Carried, Rows, Wanted, find, untouched

PIECE_S, PIECE_BYTES, PIECE_IMAGES = 1.0, 8_000_000, 64


@dataclass(frozen=True)
class Piece:
    first_row: int
    rows: Rows


def read(data: Path, variant: Path, inputs: list[str] | None, rows_per_s: float) -> Iterator[Piece]:
    interface, batch = Interface.load(variant), Settings.load(variant).batch_size
    is_raw = (variant / FUNCTIONS_FOLDER / "preprocess.pickle").exists()
    wanted = Wanted(
        arguments=() if is_raw else [each.name for each in interface.inputs],
        text=True if interface.text else None if is_raw else False,
        inputs=inputs or interface.columns or (interface.text or {}).get("pairs"),
        reads_labels=False,
    )
    done = 0
    for rows in stream_data(data, wanted):
        row_bytes = sum(each[0].nbytes for each in (rows.arrays or {}).values()) or 100
        most = min(PIECE_S * rows_per_s, PIECE_IMAGES if rows.images else PIECE_BYTES / row_bytes)
        size = batch * max(1, int(most) // batch)
        for start in range(0, len(rows), size):
            yield _piece(done + start, rows, slice(start, start + size))
        done += len(rows)


def _piece(first_row: int, rows: Rows, span: slice) -> Piece:
    if rows.images:
        files = [Carried(str(each), each.read_bytes()) for each in rows.images[span]]
        return Piece(first_row, Rows(rows.origin, images=files))
    arrays = rows.arrays and {name: array[span] for name, array in rows.arrays.items()}
    return Piece(first_row, Rows(rows.origin, texts=rows.texts and rows.texts[span], arrays=arrays))


def packed(package: Path) -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.add(package, ".")
    return buffer.getvalue()


class Worker:
    def __init__(self, package: bytes) -> None:
        self._lifetime = contextlib.ExitStack()
        folder = self._lifetime.enter_context(scratch_folder())
        with tarfile.open(fileobj=io.BytesIO(package)) as archive:
            archive.extractall(folder, filter="data")
        self._model = load_packaged(folder)
        [variant] = (folder / "data").iterdir()
        interface = Interface.load(variant)
        self._is_raw = (
            interface.detector or (variant / FUNCTIONS_FOLDER / "preprocess.pickle").exists()
        )
        self._names = [each.name for each in interface.inputs]
        self._transform_file, self._transform = variant / TRANSFORM_FILE, None

    def __call__(self, piece: Piece) -> pa.Table:
        rows = piece.rows
        last = piece.first_row + len(rows) - 1
        inputs = rows.take(range(len(rows)), self._image_transform() if rows.images else None)
        if isinstance(inputs, dict) and len(inputs) > 1 and not self._is_raw:
            inputs = {find(n, self._names, rows.origin, False) or n: a for n, a in inputs.items()}
        with as_input_error(
            f"The model fails on rows {piece.first_row} to {last} of {rows.origin}"
        ):
            outputs = self._model.predict(as_argument(inputs))
            named = {"image": list(map(str, rows.images))} if rows.images else {}
            return tables.table_of(range(piece.first_row, last + 1), named, outputs)

    def _image_transform(self) -> Any:
        if self._is_raw:
            return untouched
        if not self._transform_file.exists():
            raise InputError(
                "This version has no transform for images. Give its rows as an .npz file."
            )
        self._transform = self._transform or pickle.loads(self._transform_file.read_bytes())
        return self._transform
