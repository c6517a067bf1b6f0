"""Around any engine: any number of rows in, the original's outputs out."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .cascade import Engine
from .detector import Detector
from .feeds import Batch, Place, feeder
from .manifest import Interface, Tensor
from .pickles import load_function

# OpenVINO's bindings deadlock if two threads are the first to hand them an array.
_first_call = threading.Lock()


class _Answer(NamedTuple):
    place: Place
    outputs: list[np.ndarray]
    fed_rows: int
    attention_mask: Any


class Pipeline:
    def __init__(
        self, engine: Engine, folder: Path, interface: Interface, batch_size: int, streams: int = 1
    ) -> None:
        self.engine = engine
        self.feeder = feeder(interface, folder)
        self._interface = interface
        self.batch_size = batch_size
        self._streams = ThreadPoolExecutor(streams) if streams > 1 else None
        self._detector = Detector(**interface.detector) if interface.detector else None
        self.finish = _finisher(folder, interface)
        self._has_run = False
        is_scored = not interface.postprocess or interface.postprocess["scored"]
        self.scored_instead = None if is_scored else self.unfinished  # of what `predict` gives

    def predict(self, data: Any) -> Any:
        outputs = self.unfinished(data)
        return self.finish(outputs, data) if self.finish else outputs

    def unfinished(self, data: Any) -> Any:
        """What the user's `postprocess` gets."""
        batches: Any = self.feeder.stream(data, self.batch_size)
        if self._streams and len(batches := list(batches)) > 1:
            answers = list(self._streams.map(self._answer, batches))
        else:
            answers = list(map(self._answer, batches))
        interface, rows = self._interface, sum(len(each.place) for each in answers)
        if interface.listed_outputs:
            return _listed(interface, answers, rows)
        outputs = {
            tensor.name: _assembled(tensor, at, answers, rows, bool(interface.text))
            for at, tensor in enumerate(interface.outputs)
        }
        if self._detector:
            return self._detector.boxes(outputs, data)
        return outputs if interface.named_outputs else next(iter(outputs.values()))

    def _answer(self, batch: Batch) -> _Answer:
        place, feed = batch
        if self._has_run:
            outputs = self.engine(feed)
        else:
            with _first_call:
                outputs = self.engine(feed)
            self._has_run = True
        return _Answer(place, outputs, len(feed[0]), feed[1] if self._interface.text else None)


def _finisher(folder: Path, interface: Interface) -> Callable[[Any, Any], Any] | None:
    """The user's `postprocess`, as a function of the outputs and the inputs."""
    if not interface.postprocess or not (function := load_function(folder, "postprocess")):
        return None
    return function if interface.postprocess["takes_inputs"] else lambda given, _: function(given)


def _assembled(tensor: Tensor, at: int, answers: list[_Answer], rows: int, of_text: bool) -> Any:
    """One output in the caller's row order."""
    if tensor.varies and of_text:
        return _by_token(tensor, at, answers, rows)
    if tensor.varies:
        by_row = {r: e for a in answers for r, e in zip(a.place, a.outputs[at], strict=False)}
        return [by_row[row] for row in range(rows)]
    if rows == 1 and answers[0].fed_rows == 1:
        return answers[0].outputs[at].reshape(1, *tensor.shape).astype(tensor.dtype, copy=False)
    output = np.empty((rows, *tensor.shape), tensor.dtype)
    for place, outputs, fed_rows, _ in answers:
        where = slice(place.start, place.stop) if isinstance(place, range) else place
        output[where] = outputs[at].reshape(fed_rows, *tensor.shape)[: len(place)]
    return output


def _by_token(tensor: Tensor, at: int, answers: list[_Answer], rows: int) -> np.ndarray:
    if rows == 1 and answers[0].attention_mask.all():
        return answers[0].outputs[at].astype(tensor.dtype, copy=False)
    longest = max((each.outputs[at].shape[1] for each in answers), default=0)
    output = np.zeros((rows, longest, *tensor.shape[1:]), tensor.dtype)
    for place, outputs, _, mask in answers:
        for row, values, length in zip(place, outputs[at], mask.sum(axis=1), strict=True):
            output[row, :length] = values[:length]
    return output


def _listed(interface: Interface, answers: list[_Answer], rows: int) -> list[Any]:
    entries: list[Any] = [None] * rows
    for place, (*joined, lengths), _, _ in answers:
        for row, end, length in zip(place, lengths.cumsum(), lengths, strict=False):
            entry = {
                tensor.name: array[end - length : end].astype(tensor.dtype)
                for tensor, array in zip(interface.outputs, joined, strict=True)
            }
            entries[row] = entry if interface.named_outputs else next(iter(entry.values()))
    return entries
