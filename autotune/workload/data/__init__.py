"""A `data:` reference -> rows."""

from pathlib import Path

from autotune.errors import InputError, as_input_error
from autotune.workload.data.arrays import read_dataset, read_npz
from autotune.workload.data.folder import read_image_folder
from autotune.workload.data.rows import Rows, Wanted, refuse_oversize
from autotune.workload.data.table import READERS, read_table


def load_data(reference: str, wanted: Wanted) -> Rows:
    with as_input_error(f"Could not read {reference}"):
        rows = _read(reference, wanted)
    if len(rows) == 0:
        raise InputError(f"{reference} has no rows.")
    refuse_oversize(reference, rows=len(rows))
    if wanted.text and rows.texts is None:
        raise InputError(f"The model takes text, but {reference} holds none.")
    if rows.texts is not None and not wanted.text:
        raise InputError(f"{reference} holds text, but only `hf:` text models take it.")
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
    if path.suffix.lower() in READERS:
        return read_table(path, wanted)
    raise InputError(
        f"{path}: data must be {', '.join(READERS)}, .npz, a folder of images or file.py:function."
    )
