"""Python datasets and loaders."""

import pickle
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from autotune.config import GIVEN_SUFFIX
from autotune.errors import InputError
from autotune.workload import usercode
from autotune.workload.data.arrays import rows_of
from autotune.workload.data.rows import Rows, Wanted

# A larger dataset is sampled: a search uses no more.
MAX_DATASET_ROWS = 50_000
MAX_DATASET_BYTES = 2_000_000_000


@dataclass(frozen=True)
class Drawn:
    items: list[Any]
    total: int  # 0 if it is unknown
    row_s: float


def read_dataset(reference: str, wanted: Wanted) -> Rows:
    if reference.endswith(GIVEN_SUFFIX):
        drawn = pickle.loads(Path(reference).read_bytes())
    else:
        drawn = draw(usercode.call_function(reference), reference)
    fields: dict[str, list[Any]] = {}
    for item in drawn.items:
        for name, value in _name_fields(item, wanted).items():
            fields.setdefault(name, []).append(value)
    if not fields:
        return Rows(reference)
    return replace(rows_of(fields, wanted, reference), row_s=drawn.row_s, total=drawn.total)


def draw(data: Any, reference: str) -> Drawn:
    """Its rows, or a random sample of them, with arrays for tensors."""
    kept: list[Any] = []
    size = 0

    def plain(value: Any) -> Any:
        nonlocal size
        if isinstance(value, Mapping):
            return {name: plain(each) for name, each in value.items()}
        if isinstance(value, tuple | list):
            return [plain(each) for each in value]
        value = value.numpy(force=True) if isinstance(value, torch.Tensor) else value
        size += 3 * value.width * value.height if isinstance(value, Image.Image) else 0
        size += getattr(value, "nbytes", 0)
        return value

    items, total = _items(data, reference)
    started = time.perf_counter()
    for item in items:
        if len(kept) >= MAX_DATASET_ROWS or size > MAX_DATASET_BYTES:
            if total:
                break
            raise InputError(
                f"{reference} streams over {MAX_DATASET_ROWS:,} rows or "
                f"{MAX_DATASET_BYTES // 10**9} GB. Return a random sample, or a Dataset with a length."
            )
        kept.append(plain(item))
    seconds = (time.perf_counter() - started) / max(getattr(data, "num_workers", 1), 1)
    return Drawn(kept, total, seconds / max(len(kept), 1))


def _items(data: Any, reference: str) -> tuple[Iterable[Any], int]:
    """Single rows, and their number if they come in random order."""
    loader = data if isinstance(data, DataLoader) else None
    dataset: Any = data.dataset if loader is not None else data
    indexed = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    if not isinstance(dataset, Iterable) and not indexed:
        raise InputError(f"{reference} must give a Dataset or DataLoader, not {type(data)}.")
    shuffle = np.random.default_rng(0).permutation
    if loader is None:
        return (
            ((dataset[int(i)] for i in shuffle(len(dataset))), len(dataset))
            if indexed
            else (data, 0)
        )
    if indexed and loader.batch_size:
        # The same rows and collation, in an order that any prefix samples fairly.
        order = shuffle(sorted(loader.sampler)).tolist()
        batches = DataLoader(
            dataset, loader.batch_size, sampler=order, collate_fn=loader.collate_fn
        )
        return _unbatch(batches), len(order)
    return _unbatch(loader), 0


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
