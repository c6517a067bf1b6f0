"""A `data:` reference -> rows."""

from collections.abc import Iterator
from pathlib import Path

from autotune.config import GIVEN_SUFFIX
from autotune.errors import InputError, as_input_error
from autotune.workload.data.arrays import read_npz
from autotune.workload.data.coco import read_coco
from autotune.workload.data.folder import read_image_folder
from autotune.workload.data.frames import READERS
from autotune.workload.data.rows import MAX_TABLE_BYTES, Rows, Wanted, refuse_oversize
from autotune.workload.data.table import read_table, stream_table


def load_data(reference: str, wanted: Wanted) -> Rows:
    with as_input_error(f"Could not read {reference}"):
        return _checked(_read(reference, wanted), reference, wanted)


def stream_data(path: Path, wanted: Wanted) -> Iterator[Rows]:
    """Every row, in order. Only a table comes in several pieces."""
    if path.suffix.lower() not in READERS or not path.is_file():
        yield load_data(str(path), wanted)
        return
    with as_input_error(f"Could not read {path}"):
        for rows in stream_table(path, wanted):
            yield _checked(rows, str(path), wanted)


def _checked(rows: Rows, reference: str, wanted: Wanted) -> Rows:
    if len(rows) == 0:
        raise InputError(f"{reference} has no rows.")
    refuse_oversize(reference, rows=len(rows))
    if wanted.group_required and rows.groups is None:
        raise InputError(f"{reference} has no `group`. List its rows in a table.")
    if wanted.label_required and rows.labels is None:
        raise InputError(f"`label` is set, but {reference} has no labels.")
    if wanted.text and rows.texts is None:
        raise InputError(f"The model takes text, but {reference} holds none.")
    if rows.texts is not None and wanted.text is False:
        raise InputError(
            f"{reference} holds text, which this model takes only through `preprocess`."
        )
    return rows


def _read(reference: str, wanted: Wanted) -> Rows:
    if ".py:" in reference or reference.endswith(GIVEN_SUFFIX):
        from autotune.workload.data.datasets import read_dataset  # which imports torch

        return read_dataset(reference, wanted)
    path = Path(reference)
    if path.is_dir():
        return read_image_folder(path, wanted)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if path.suffix.lower() in READERS:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(
                f"{path} is over the limit of {MAX_TABLE_BYTES // 10**9} GB. Give a sample."
            )
        return read_table(path, wanted)
    refuse_oversize(reference, size=path.stat().st_size)
    if path.suffix.lower() == ".npz":
        return read_npz(path, wanted)
    if path.suffix.lower() == ".json":
        return read_coco(path)
    raise InputError(
        f"{path}: data must be {', '.join(READERS)}, .npz, COCO .json, a folder of images or "
        "file.py:function."
    )
