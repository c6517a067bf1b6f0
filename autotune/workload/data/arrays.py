"""`.npz` files and Python datasets."""

import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from autotune.errors import InputError
from autotune.workload import usercode
from autotune.workload.data.rows import (
    Rows,
    Wanted,
    find,
    find_roles,
    listing,
    refuse_oversize,
    stacked,
)

# A larger dataset is sampled: a search uses no more.
MAX_DATASET_ROWS = 50_000
MAX_DATASET_BYTES = 2_000_000_000


def read_npz(path: Path, wanted: Wanted) -> Rows:
    with zipfile.ZipFile(path) as archive:
        refuse_oversize(str(path), size=sum(member.file_size for member in archive.infolist()))
    with np.load(path, allow_pickle=False) as arrays:
        return _rows(dict(arrays), wanted, str(path))


def read_dataset(reference: str, wanted: Wanted) -> Rows:
    fields: dict[str, list[Any]] = {}
    size = 0
    data = usercode.call_function(reference)
    items, shuffled = _items(data, reference)
    started = time.perf_counter()
    for count, item in enumerate(items):
        if count >= MAX_DATASET_ROWS or size > MAX_DATASET_BYTES:
            if shuffled:
                break
            raise InputError(
                f"{reference} streams over {MAX_DATASET_ROWS:,} rows or "
                f"{MAX_DATASET_BYTES // 10**9} GB. Return a random sample, or a Dataset with a length."
            )
        for name, value in _name_fields(item, wanted).items():
            if isinstance(value, torch.Tensor):
                value = value.numpy(force=True)
            fields.setdefault(name, []).append(value)
            size += 3 * value.width * value.height if isinstance(value, Image.Image) else 0
            size += getattr(value, "nbytes", 0)
    if not fields:
        return Rows(reference)
    seconds = (time.perf_counter() - started) / max(getattr(data, "num_workers", 1), 1)
    rows = _rows(fields, wanted, reference)
    return replace(rows, row_s=seconds / len(rows))


def _items(data: Any, reference: str) -> tuple[Iterable[Any], bool]:
    """Single rows, and whether they come in random order."""
    loader = data if isinstance(data, DataLoader) else None
    dataset: Any = data.dataset if loader is not None else data
    indexed = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    if not isinstance(dataset, Iterable) and not indexed:
        raise InputError(f"{reference} must return a Dataset or DataLoader, not {type(data)}.")
    shuffle = np.random.default_rng(0).permutation
    if loader is None:
        return (
            ((dataset[int(i)] for i in shuffle(len(dataset))), True) if indexed else (data, False)
        )
    if indexed and loader.batch_size:
        # The same rows and collation, in an order that any prefix samples fairly.
        order = shuffle(sorted(loader.sampler)).tolist()
        batches = DataLoader(
            dataset, loader.batch_size, sampler=order, collate_fn=loader.collate_fn
        )
        return _unbatch(batches), True
    return _unbatch(loader), False


def _unbatch(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        if isinstance(batch, Mapping):
            for row in zip(*batch.values(), strict=True):
                yield dict(zip(batch, row, strict=True))
        elif isinstance(batch, tuple | list) and not isinstance(batch[0], str):
            yield from zip(*batch, strict=True)
        else:
            yield from batch


def _name_fields(item: Any, wanted: Wanted) -> dict[str, Any]:
    """A tuple holds forward's required arguments, then perhaps a label."""
    if isinstance(item, Mapping):
        return dict(item)
    values = list(item) if isinstance(item, tuple | list) else [item]
    fields = {}
    if len(values) > max(1, 1 if wanted.text else wanted.required_arguments):
        fields[next(iter(wanted.labels), "label")] = values.pop()
    if len(values) == 1 and isinstance(values[0], Mapping):
        return fields | dict(values[0])
    names = [*wanted.arguments, *(f"input_{index}" for index in range(len(values)))]
    return fields | dict(zip(names, values, strict=False))


def _rows(fields: Mapping[str, Any], wanted: Wanted, origin: str) -> Rows:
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
