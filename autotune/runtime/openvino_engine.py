"""Runs an OpenVINO model on the CPU."""

import functools
import threading
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from .manifest import Feed, Interface, Settings

MODEL_FILE = "model.xml"
_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


class Engine:
    def __init__(self, folder: Path, settings: Settings, interface: Interface) -> None:
        self._core = openvino.Core()
        self._model = self._core.read_model(folder / MODEL_FILE)
        self._settings = settings
        self._interface = interface
        varies = any(tensor.varies for tensor in interface.inputs)
        self._can_be_static = not varies and not interface.batch_limits
        self._compiled = functools.cache(self._compile)
        self._compiling = threading.Lock()
        self._thread = threading.local()
        self._request(self._is_static(settings.batch_size))

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        request = self._request(self._is_static(len(feed[0])))
        return list(request.infer(feed, share_inputs=True).to_tuple())

    def _is_static(self, rows: int) -> bool:
        """The tuned size gets a faster fixed-shape graph; any other size a general one."""
        return rows == self._settings.batch_size and self._can_be_static

    def _request(self, static: bool) -> Any:
        """An infer request serves one thread at a time."""
        requests = vars(self._thread).setdefault("requests", {})
        if static not in requests:
            with self._compiling:
                requests[static] = self._compiled(static).create_infer_request()
        return requests[static]

    def _compile(self, static: bool) -> Any:
        model = self._model
        if static:
            model = model.clone()
            shapes = [[self._settings.batch_size, *each.shape] for each in self._interface.inputs]
            model.reshape(dict(enumerate(map(openvino.PartialShape, shapes))))
        return self._core.compile_model(
            model,
            "CPU",
            {
                "PERFORMANCE_HINT": "LATENCY",
                # Left unsaid, OpenVINO picks bf16 wherever the CPU has it.
                "INFERENCE_PRECISION_HINT": _PRECISIONS[self._settings.precision],
                "INFERENCE_NUM_THREADS": self._settings.threads,
                "NUM_STREAMS": self._settings.streams,
            },
        )
