"""The user's data files as one list of rows, in the form that the model takes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from autotune.config import Config
from autotune.errors import InputError
from autotune.workload.data import load_data
from autotune.workload.data.rows import Inputs, Rows, Wanted, find, listing
from autotune.workload.models.source import Source
from autotune.workload.splits import DATA, HOLDOUT, UNLABELLED


class Corpus:
    def __init__(self, config: Config, source: Source) -> None:
        self._source = source
        wanted = Wanted(
            arguments=source.input_names,
            required_arguments=source.required_inputs,
            text=source.text is not None,
            inputs=config.inputs,
            label=config.label,
            group=config.group,
            label_required=config.label is not None,
            group_required=config.group is not None,
        )
        data = load_data(config.data, wanted)
        self.columns = data.columns if data.arrays and list(data.arrays) == ["features"] else None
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
        return {name: np.concatenate([each[name] for each in pieces])[order] for name in pieces[0]}

    def check_files_agree(self) -> None:
        layouts = {}
        for rows in self._files.values():
            if isinstance(first := self._take_from(rows, [0]), dict):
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
        inputs = rows.take(indices, self._source.transform)
        return self._as_arguments(inputs, rows.origin) if isinstance(inputs, dict) else inputs

    def _conformed(self, rows: Rows) -> Rows:
        """So that a row is recognised in another file, whatever float type that stores."""
        return (
            replace(rows, arrays=self._as_arguments(rows.arrays, rows.origin))
            if rows.arrays
            else rows
        )

    def _as_arguments(self, arrays: dict[str, np.ndarray], origin: str) -> dict[str, np.ndarray]:
        """Named after forward's arguments, in their order, in the model's float type."""
        arguments = self._source.input_names
        matched = {find(name, arguments, origin, required=False): a for name, a in arrays.items()}
        if None not in matched:
            arrays = {name: matched[name] for name in arguments if name in matched}
        elif len(arrays) == 1 and arguments:
            arrays = {arguments[0]: next(iter(arrays.values()))}
        elif arguments and len(arrays) > len(arguments):
            raise InputError(
                f"{origin} has {listing(list(arrays))}; forward takes {listing(arguments)}."
            )
        weights = self._source.module.parameters()
        floats = np.float64 if any(each.dtype == torch.float64 for each in weights) else np.float32
        return {
            name: array.astype(floats, copy=False) if array.dtype.kind == "f" else array
            for name, array in arrays.items()
        }
