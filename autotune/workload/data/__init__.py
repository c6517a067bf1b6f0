"""A `data:` reference -> rows."""

from pathlib import Path

from autotune.errors import InputError, as_input_error
from autotune.workload.data.arrays import read_dataset, read_npz
from autotune.workload.data.coco import read_coco
from autotune.workload.data.delimited import read_lines
from autotune.workload.data.folder import read_image_folder
from autotune.workload.data.rows import Rows, Wanted, refuse_oversize
from autotune.workload.data.table import READERS, read_table


def load_data(reference: str, wanted: Wanted) -> Rows:
    with as_input_error(f"Could not read {reference}"):
        rows = _read(reference, wanted)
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
    if ".py:" in reference:
        return read_dataset(reference, wanted)
    path = Path(reference)
    if path.is_dir():
        return read_image_folder(path, wanted)
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    refuse_oversize(reference, size=path.stat().st_size)
    if path.suffix.lower() == ".npz":
        return read_npz(path, wanted)
    if path.suffix.lower() == ".json":
        return read_coco(path)
    if path.suffix.lower() == ".txt":
        return read_lines(path)
    if path.suffix.lower() in READERS:
        return read_table(path, wanted)
    raise InputError(
        f"{path}: data must be {', '.join(READERS)}, .txt, .npz, COCO .json, a folder of images or "
        "file.py:function."
    )
