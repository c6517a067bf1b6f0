"""Runs an ONNX graph on ONNX Runtime's CPU provider."""

from pathlib import Path

import numpy as np
import onnxruntime

from .feeds import Feed
from .manifest import Interface, Settings

MODEL_FILE = "model.onnx"


def input_name(position: int) -> str:
    return f"input_{position}"


class Engine:
    def __init__(self, folder: Path, settings: Settings, interface: Interface) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Each stream's calling thread works too, beside the pool that they share.
        options.intra_op_num_threads = settings.threads - settings.streams + 1
        # Threads that spin on after a call would take the cores from a cascade's other stage.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = (
            levels.ORT_ENABLE_ALL if settings.fusion else levels.ORT_ENABLE_BASIC
        )
        self._session = onnxruntime.InferenceSession(
            folder / MODEL_FILE,
            options,
            providers=["CPUExecutionProvider"],
            disabled_optimizers=["SkipLayerNormFusion"],  # slower than the two nodes it replaces
        )
        self._names = [input_name(position) for position in range(len(interface.inputs))]

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        return list(self._session.run(None, dict(zip(self._names, feed, strict=True))))
