"""What a caller passes to `predict` -> batches of the model's input tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .manifest import TOKENIZER_FILE, Interface, Tensor

Feed = list[np.ndarray]
Batch = tuple[slice | list[int], Feed]  # where its rows stand in the call, and their tensors

_ENCODING_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}


class ArrayFeeder:
    def __init__(self, interface: Interface) -> None:
        self._inputs = interface.inputs
        self._columns = interface.columns

    def batches(self, data: Any, size: int) -> list[Batch]:
        arrays = list(map(_conform, self._select(data), self._inputs))
        rows = len(arrays[0])
        if any(len(array) != rows for array in arrays):
            raise ValueError("All inputs must have the same number of rows.")
        spans = [slice(start, start + size) for start in range(0, rows, size)]
        return [(span, [array[span] for array in arrays]) for span in spans]

    def _select(self, data: Any) -> list[Any]:
        names = [tensor.name for tensor in self._inputs]
        if isinstance(data, Mapping) or len(names) > 1:
            if not hasattr(data, "keys") or any(name not in data for name in names):
                raise ValueError(f"Pass a dict of arrays named {', '.join(names)}.")
            return [data[name] for name in names]
        # Named columns may come in any order; a frame made from an array has numbered ones.
        if self._columns and any(isinstance(name, str) for name in getattr(data, "columns", ())):
            return [data[self._columns]]
        return [data]


def _conform(values: Any, tensor: Tensor) -> np.ndarray:
    given = np.asarray(values)
    if given.shape[:1] == (0,):
        return given
    if given.ndim == 0 or list(given.shape[1:]) != tensor.shape:
        expected = ", ".join(["rows", *map(str, tensor.shape)])
        raise ValueError(f"`{tensor.name}` must have shape ({expected}), not {given.shape}.")
    array = np.ascontiguousarray(given, dtype=tensor.dtype)
    if array.dtype != given.dtype and array.dtype.kind != "f" and not np.array_equal(array, given):
        raise ValueError(f"`{tensor.name}` must hold {tensor.dtype} values.")
    return array


class TextFeeder:
    def __init__(self, interface: Interface, folder: Path) -> None:
        from tokenizers import Tokenizer

        assert interface.text is not None
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self._prompt = interface.text["prompt"]
        self._fields = [
            (_ENCODING_FIELDS[tensor.name], interface.text["padding"].get(tensor.name, 0))
            for tensor in interface.inputs
        ]

    def encode(self, data: Any) -> list[Any]:
        texts = [self._prompt + text for text in _strings(data)]
        if len(texts) == 1:  # skips the tokenizer's thread pool
            return [self.tokenizer.encode(texts[0])]
        return list(self.tokenizer.encode_batch_fast(texts))

    def batches(self, data: Any, size: int) -> list[Batch]:
        encodings = self.encode(data)
        # Rows of like length share a batch, so that little of the work is padding.
        order = sorted(range(len(encodings)), key=lambda row: -len(encodings[row]))
        groups = [order[start : start + size] for start in range(0, len(order), size)]
        return [(rows, self._pad([encodings[row] for row in rows])) for rows in groups]

    def _pad(self, encodings: list[Any]) -> Feed:
        feed = []
        for field, padding in self._fields:
            tensor = np.full((len(encodings), max(1, len(encodings[0]))), padding, np.int64)
            for row, encoding in zip(tensor, encodings, strict=True):
                row[: len(encoding)] = getattr(encoding, field)
            feed.append(tensor)
        return feed


def _strings(data: Any) -> list[str]:
    if not isinstance(data, list):
        array = np.asarray(data, dtype=object)
        data = array.ravel().tolist() if array.shape[1:] in ((), (1,)) else [data]
    if not all(isinstance(text, str) for text in data):
        raise ValueError("This is a text model: pass a list of strings.")
    return data


def feeder(interface: Interface, folder: Path) -> ArrayFeeder | TextFeeder:
    return TextFeeder(interface, folder) if interface.text else ArrayFeeder(interface)
