"""The served model: any number of rows in, the original's outputs out."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .cascade import Cascade, Engine, tempered
from .cpu import int8_can_saturate, usable_cores
from .feeds import Batch, Feed, feeder
from .manifest import ESCALATION_FILE, FALLBACK_FOLDER, Escalation, Interface, Settings, Tensor

# OpenVINO's bindings deadlock if two threads are the first to hand them an array.
_first_call = threading.Lock()


class Predictor:
    def __init__(self, folder: Path, settings: Settings) -> None:
        if settings.needs_vnni and int8_can_saturate():
            raise RuntimeError(
                "This int8 model was verified on a CPU with VNNI and can give wrong results "
                "without it. Run the search on the kind of machine that will serve it."
            )
        threads = min(settings.threads, usable_cores())
        settings = replace(settings, threads=threads, streams=min(settings.streams, threads))
        self._interface = Interface.load(folder)
        self._feeder = feeder(self._interface, folder)
        self._max_batch_size = settings.max_batch_size
        module = importlib.import_module(f".{settings.runtime}_engine", __package__)
        self._engine: Engine = module.Engine(folder, settings, self._interface)
        self.cascade = None
        if (folder / FALLBACK_FOLDER).exists():
            rule = Escalation.load(folder)
            settings = replace(settings, precision=rule.precision, fusion=rule.fusion)
            second = module.Engine(folder / FALLBACK_FOLDER, settings, self._interface)
            self._engine = self.cascade = Cascade(self._engine, second, rule)
        elif (folder / ESCALATION_FILE).exists():
            self._engine = tempered(self._engine, Escalation.load(folder))
        self._streams = ThreadPoolExecutor(settings.streams) if settings.streams > 1 else None
        self._has_run = False

    def predict(self, data: Any) -> np.ndarray | dict[str, np.ndarray]:
        batches = self._feeder.batches(data, self._max_batch_size)
        spread = self._streams.map if self._streams and len(batches) > 1 else map
        results = list(spread(self._run, [feed for _, feed in batches]))
        outputs = {
            tensor.name: _assemble(tensor, batches, [result[index] for result in results])
            for index, tensor in enumerate(self._interface.outputs)
        }
        return outputs if self._interface.named_outputs else next(iter(outputs.values()))

    def _run(self, feed: Feed) -> list[np.ndarray]:
        if self._has_run:
            return self._engine(feed)
        with _first_call:
            outputs = self._engine(feed)
        self._has_run = True
        return outputs


def _assemble(tensor: Tensor, batches: list[Batch], pieces: list[np.ndarray]) -> np.ndarray:
    """One output in the caller's row order."""
    rows = sum(len(feed[0]) for _, feed in batches)
    if not tensor.per_token:
        if rows == 1:
            return pieces[0].reshape(1, *tensor.shape).astype(tensor.dtype, copy=False)
        output = np.empty((rows, *tensor.shape), tensor.dtype)
        for (place, feed), piece in zip(batches, pieces, strict=True):
            output[place] = piece.reshape(len(feed[0]), *tensor.shape)
        return output
    longest = max((piece.shape[1] for piece in pieces), default=0)
    output = np.zeros((rows, longest, *tensor.shape[1:]), tensor.dtype)
    for (place, feed), piece in zip(batches, pieces, strict=True):
        attention_mask = feed[1]
        output[place, : piece.shape[1]] = np.where(attention_mask[..., None], piece, 0)
    return output


def _load_pyfunc(data_path: str) -> Predictor:
    """MLflow's entry point."""
    return Predictor(Path(data_path), Settings.load(Path(data_path)))
