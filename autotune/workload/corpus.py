"""The user's data files as one list of rows, in the form that the model takes."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from autotune.config import Config
from autotune.errors import InputError
from autotune.workload.data import load_data
from autotune.workload.data.rows import Inputs, Rows, Wanted, stacked, untouched
from autotune.workload.models.source import Source
from autotune.workload.splits import DATA, HOLDOUT, UNLABELLED

TIMED_ROWS = 8


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    if len({each.shape[1:] for each in arrays}) == 1:
        return np.concatenate(arrays)
    return stacked([row for each in arrays for row in each])


class Corpus:
    def __init__(self, config: Config, source: Source) -> None:
        self._source = source
        self._is_raw = bool(source.preprocess or source.detector)  # the served model prepares it
        self._transform = untouched if self._is_raw else source.transform
        wanted = Wanted(
            arguments=() if self._is_raw else source.input_names,
            required_arguments=1 if self._is_raw else source.required_inputs,
            text=True if source.text else None if source.preprocess else False,
            inputs=config.inputs,
            labels=[config.label] if isinstance(config.label, str) else config.label or (),
            group=config.group,
            label_required=config.label is not None,
            group_required=config.group is not None,
        )
        data = load_data(config.data, wanted)
        self.columns = data.columns if data.arrays and list(data.arrays) == ["features"] else None
        self.input_columns = data.columns
        self.has_images = data.images is not None
        self.pairs = data.columns if data.texts and len(data.columns) == 2 else None
        if data.arrays and data.columns:  # other tables may order their columns otherwise
            wanted = replace(wanted, inputs=data.columns)
        self._files = {DATA: data}
        if config.holdout:
            self._files[HOLDOUT] = load_data(config.holdout, wanted)
            if data.labels is not None and self._files[HOLDOUT].labels is None:
                raise InputError(f"{config.data} has labels, but {config.holdout} has none.")
        if config.unlabelled:
            optional = replace(wanted, label_required=False, group_required=False)
            self._files[UNLABELLED] = replace(load_data(config.unlabelled, optional), labels=None)
        sizes = [len(rows) for rows in self._files.values()]
        self.files = np.repeat(list(self._files), sizes)
        self._row_in_file = np.concatenate([np.arange(size) for size in sizes])

    def __len__(self) -> int:
        return len(self.files)

    @property
    def sampled(self) -> list[str]:
        return [
            f"{rows.origin} has {rows.total:,} rows, of which a random {len(rows):,} are used."
            for rows in self._files.values()
            if rows.total > len(rows)
        ]

    @cached_property
    def keys(self) -> list[str]:
        return [key for rows in self._files.values() for key in self._conformed(rows).keys()]  # noqa: SIM118

    @property
    def groups(self) -> list[str | None]:
        return [group if group is None else str(group) for group in self._column("groups")]

    @cached_property
    def labels(self) -> list[Any]:
        """None for a row without one."""
        return self._column("labels")

    def take(self, indices: Sequence[int] | np.ndarray) -> Inputs:
        indices = np.asarray(indices)
        files = self.files[indices]
        pieces: list[Any] = [
            self._take_from(self._files[file], self._row_in_file[indices[files == file]].tolist())
            for file in np.unique(files)
        ]
        if len(pieces) == 1:
            return pieces[0]
        order = np.argsort(np.argsort(files, kind="stable"))
        if isinstance(pieces[0], list):
            texts = [text for piece in pieces for text in piece]
            return [texts[position] for position in order]
        return {name: _joined([each[name] for each in pieces])[order] for name in pieces[0]}

    def loading_s(self) -> float:
        """A row's time in the user's dataset, in decoding and in the model's transform."""
        data, started = self._files[DATA], time.perf_counter()
        rows = min(len(data), TIMED_ROWS) if data.images else 0
        for row in range(rows):
            self._take_from(data, [row])
        return data.row_s + (time.perf_counter() - started) / max(rows, 1)

    def check_files_agree(self) -> None:
        layouts = {}
        for rows in self._files.values():
            if isinstance(first := self._take_from(rows, [0]), dict):
                if rows.images or any(each.dtype == object for each in first.values()):
                    return  # sizes may vary
                layouts[rows.origin] = str({name: each.shape[1:] for name, each in first.items()})
        if len(set(layouts.values())) > 1:
            found = "; ".join(f"{origin} has {layout}" for origin, layout in layouts.items())
            raise InputError(f"The data files hold rows of different shapes: {found}.")

    def _column(self, field: str) -> list[Any]:
        return [
            value
            for rows in self._files.values()
            for value in (
                [None] * len(rows) if getattr(rows, field) is None else getattr(rows, field)
            )
        ]

    def _take_from(self, rows: Rows, indices: list[int]) -> Inputs:
        inputs = rows.take(indices, self._transform)
        return self._as_arguments(inputs, rows.origin) if isinstance(inputs, dict) else inputs

    def _conformed(self, rows: Rows) -> Rows:
        """So that a row is recognised in another file, whatever float type that stores."""
        return (
            replace(rows, arrays=self._as_arguments(rows.arrays, rows.origin))
            if rows.arrays
            else rows
        )

    def _as_arguments(self, arrays: dict[str, np.ndarray], origin: str) -> dict[str, np.ndarray]:
        return arrays if self._is_raw else self._source.as_arguments(arrays, origin)
