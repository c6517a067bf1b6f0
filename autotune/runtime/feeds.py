"""What a caller passes to `predict` -> batches of the model's input tensors."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .detector import Detector
from .manifest import ANY_SIZE, TOKENIZER_FILE, Feed, Interface, Tensor
from .pickles import load_function

Place = range | list[int]  # of a batch's rows in the call; the feed may have spare rows after them
Batch = tuple[Place, Feed]

_ENCODING_FIELDS = {
    "input_ids": "ids",
    "attention_mask": "attention_mask",
    "token_type_ids": "type_ids",
}


class Feeder(ABC):
    @abstractmethod
    def stream(self, data: Any, size: int) -> Iterator[Batch]: ...

    def batches(self, data: Any, size: int) -> list[Batch]:
        return list(self.stream(data, size))


class ArrayFeeder(Feeder):
    def __init__(self, interface: Interface, columns: list[str] | None) -> None:
        self._inputs = interface.inputs
        self._omitted = set(interface.omitted)
        self._columns = columns
        self._least_rows, self._most_rows = interface.batch_limits or (1, 2**31)
        self._varies = any(tensor.varies for tensor in interface.inputs)

    def stream(self, data: Any, size: int) -> Iterator[Batch]:
        inputs = self._select(data)
        if not self._varies:
            inputs = list(map(_conform, inputs, self._inputs))
        rows = len(inputs[0])
        if any(len(each) != rows for each in inputs):
            raise ValueError("All inputs must have the same number of rows.")
        size = min(max(size, self._least_rows), self._most_rows)
        for group in _of_one_shape(inputs) if self._varies else [range(rows)]:
            for start in range(0, len(group), size):
                place = group[start : start + size]
                if self._varies:
                    picked = ([each[row] for row in place] for each in inputs)
                    feed = list(map(_conform, picked, self._inputs))
                else:
                    feed = [each[start : start + size] for each in inputs]
                if len(place) < self._least_rows:
                    feed = [each[np.arange(self._least_rows) % len(place)] for each in feed]
                yield place, feed

    def _select(self, data: Any) -> list[Any]:
        names = [tensor.name for tensor in self._inputs]
        if isinstance(data, Mapping) or len(names) > 1:
            if not hasattr(data, "keys") or any(name not in data for name in names):
                raise ValueError(f"Pass a dict of arrays named {', '.join(names)}.")
            if ignored := self._omitted.intersection(data):
                raise ValueError(
                    f"This model was built without `{min(ignored)}`, which its data did not have."
                )
            return [data[name] for name in names]
        return [_in_order(data, self._columns)]


def _in_order(data: Any, columns: list[str] | None) -> Any:
    """Named columns may come in any order; a frame made from an array has numbered ones."""
    named = columns and any(isinstance(name, str) for name in getattr(data, "columns", ()))
    return data[columns] if named else data


def _of_one_shape(inputs: list[Any]) -> list[Place]:
    groups: dict[object, list[int]] = defaultdict(list)
    for row, values in enumerate(zip(*inputs, strict=True)):
        groups[tuple(map(np.shape, values))].append(row)
    return list(groups.values())


def _conform(values: Any, tensor: Tensor) -> np.ndarray:
    given = np.asarray(values)
    if given.shape[:1] == (0,):
        return given
    if given.ndim == 0 or not tensor.fits(given.shape[1:]):
        sizes = ["any" if size == ANY_SIZE else str(size) for size in tensor.shape]
        expected = ", ".join(["rows", *sizes])
        raise ValueError(f"`{tensor.name}` must have shape ({expected}), not {given.shape}.")
    array = np.ascontiguousarray(given, dtype=tensor.dtype)
    if array.dtype != given.dtype and array.dtype.kind != "f" and not np.array_equal(array, given):
        raise ValueError(f"`{tensor.name}` must hold {tensor.dtype} values.")
    return array


class TextFeeder(Feeder):
    def __init__(
        self, interface: Interface, folder: Path, preprocess: Callable[[Any], Any] | None = None
    ) -> None:
        from tokenizers import Tokenizer

        assert interface.text is not None
        self.tokenizer = Tokenizer.from_file(str(folder / TOKENIZER_FILE))
        self._preprocess = preprocess
        self._prompt = interface.text["prompt"]
        self._pair_columns = interface.text.get("pairs")
        self._fields = [
            (_ENCODING_FIELDS[tensor.name], interface.text["padding"].get(tensor.name, 0))
            for tensor in interface.inputs
        ]

    def encode(self, data: Any) -> list[Any]:
        texts = self._texts(data)
        if self._preprocess and texts:
            texts = self._texts(self._preprocess(list(texts)))
        if self._pair_columns:
            return list(self.tokenizer.encode_batch_fast(texts))
        if len(texts) == 1:  # skips the tokenizer's thread pool
            return [self.tokenizer.encode(self._prompt + texts[0])]
        return list(self.tokenizer.encode_batch_fast([self._prompt + text for text in texts]))

    def stream(self, data: Any, size: int) -> Iterator[Batch]:
        encodings = self.encode(data)
        if len(encodings) == 1 and len(only := encodings[0]):  # with nothing to sort or pad
            feed = [np.array([getattr(only, field)], np.int64) for field, _ in self._fields]
            return iter([(range(1), feed)])
        # Rows of like length share a batch, so that little of the work is padding.
        order = sorted(range(len(encodings)), key=lambda row: -len(encodings[row]))
        groups = [order[start : start + size] for start in range(0, len(order), size)]
        return ((rows, self._pad([encodings[row] for row in rows])) for rows in groups)

    def _texts(self, data: Any) -> list[Any]:
        return _pairs(data, self._pair_columns) if self._pair_columns else _strings(data)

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


def _pairs(data: Any, columns: list[str]) -> list[tuple[str, str]]:
    array = np.asarray(_in_order(data, columns), dtype=object)
    if array.size and (array.shape[1:] != (2,) or not all(isinstance(e, str) for e in array.flat)):
        raise ValueError(f"Pass a list of pairs of strings: ({', '.join(columns)}).")
    return [(first, second) for first, second in array]


class PreprocessingFeeder(Feeder):
    """Hands a function copies of the rows, a batch at a time, and feeds what it returns."""

    def __init__(self, preprocess: Callable[[Any], Any], interface: Interface) -> None:
        self._preprocess = preprocess
        self._columns = interface.columns
        self._names = [tensor.name for tensor in interface.inputs]
        self._arrays = ArrayFeeder(interface, None)

    def stream(self, data: Any, size: int) -> Iterator[Batch]:
        data = _in_order(data, self._columns)
        rows = len(next(iter(data.values())) if isinstance(data, Mapping) else data)
        for start in range(0, rows, size):
            ready = self._preprocess(_copied(data, slice(start, start + size)))
            if isinstance(ready, tuple):
                ready = dict(zip(self._names, ready, strict=True))
            batches = self._arrays.batches(ready, size)
            if sum(len(place) for place, _ in batches) != min(size, rows - start):
                raise ValueError("`preprocess` must return one entry a row.")
            yield from (([start + row for row in place], feed) for place, feed in batches)


def _copied(data: Any, span: slice) -> Any:
    if isinstance(data, Mapping):
        return {name: _copied(each, span) for name, each in data.items()}
    if isinstance(data, list):
        return [each.copy() if hasattr(each, "copy") else each for each in data[span]]
    rows = np.array(data[span])
    return rows.ravel().tolist() if rows.dtype.kind in "OU" and rows.size == len(rows) else rows


def feeder(interface: Interface, folder: Path) -> Feeder:
    preprocess = load_function(folder, "preprocess")
    if interface.text:
        return TextFeeder(interface, folder, preprocess)
    if interface.detector:
        preprocess = Detector(**interface.detector).pixels
    if preprocess:
        return PreprocessingFeeder(preprocess, interface)
    return ArrayFeeder(interface, interface.columns)
