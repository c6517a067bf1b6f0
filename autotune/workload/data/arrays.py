"""`.npz` files, and any other named arrays."""

import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from autotune.errors import InputError
from autotune.phrases import listing
from autotune.workload.data.rows import Rows, Wanted, find, find_roles, refuse_oversize, stacked


def read_npz(path: Path, wanted: Wanted) -> Rows:
    with zipfile.ZipFile(path) as archive:
        refuse_oversize(str(path), size=sum(member.file_size for member in archive.infolist()))
    with np.load(path, allow_pickle=False) as arrays:
        return rows_of(dict(arrays), wanted, str(path))


def rows_of(fields: Mapping[str, Any], wanted: Wanted, origin: str) -> Rows:
    names, labels, group = find_roles(list(fields), wanted, origin)
    if not wanted.inputs and len(names) > 1:
        # Leftovers could be labels under another name, which must not go unused.
        stray = [name for name in names if not find(name, wanted.arguments, origin, False)]
        if stray and (not labels or len(stray) == len(names)):
            raise InputError(
                f"{origin}: the model's forward takes {listing(wanted.arguments)}, not "
                f"{listing(stray)}. Set `label:` or `inputs:` to say what they are."
            )
        names = [name for name in names if name not in stray]
    used = [name for name in (*names, *labels, group) if name]
    if any(np.ndim(fields[name]) == 0 for name in used if isinstance(fields[name], np.ndarray)):
        raise InputError(f"{origin}: every array needs one entry a row.")
    if len({len(fields[name]) for name in used}) > 1:
        counts = ", ".join(f"{name} has {len(fields[name])}" for name in used)
        raise InputError(f"{origin}: the numbers of rows differ: {counts}.")
    rows = Rows(origin, groups=fields.get(group or ""))
    if labels:
        given = [fields[name] for name in labels]
        rows.labels = np.column_stack(given) if len(given) > 1 else given[0]
    first = fields[names[0]]
    if len(first) and isinstance(first[0], str) and len(wanted.inputs or ()) == 2:
        rows.texts = list(zip(*(map(str, fields[name]) for name in names), strict=True))
        return replace(rows, columns=names)
    if len(first) and isinstance(first[0], str | Image.Image) and len(names) > 1:
        raise InputError(f"{origin}: set `inputs:` to one of {listing(names)}.")
    if len(first) and isinstance(first[0], str):
        rows.texts = [str(text) for text in first]
    elif len(first) and isinstance(first[0], Image.Image):
        rows.images = list(first)
    else:
        rows.arrays = {name: _stack(fields[name], name, origin) for name in names}
    return rows


def _stack(values: Any, name: str, origin: str) -> np.ndarray:
    if isinstance(values, list) and len({np.ndim(value) for value in values}) > 1:
        shapes = sorted({np.shape(value) for value in values})
        raise InputError(
            f"{origin}: the rows of `{name}` must have equally many axes, not {listing(shapes, 3)}."
        )
    array = stacked(values) if isinstance(values, list) else values
    dtype = np.asarray(array[0]).dtype if array.dtype == object else array.dtype
    if dtype.kind not in "biuf":
        raise InputError(f"{origin}: `{name}` must hold numbers, not {dtype}.")
    return np.asarray(array)
