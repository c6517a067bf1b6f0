"""Runs an ONNX graph on ONNX Runtime's CPU, CUDA or TensorRT provider."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .manifest import Feed, Interface, Settings

MODEL_FILE = "model.onnx"
TENSORRT_FILE = "tensorrt/options.json"  # beside the engines that were built with them


class Engine:
    def __init__(self, folder: Path, settings: Settings, interface: Interface) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        # Each stream's calling thread works too, beside the pool that they share.
        options.intra_op_num_threads = settings.threads - settings.streams + 1
        # Threads that spin on after a call would take the cores from a cascade's other stage.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.graph_optimization_level = _level(settings)
        providers = _providers(folder, settings)
        self._session = onnxruntime.InferenceSession(
            folder / MODEL_FILE,
            options,
            providers=providers,
            disabled_optimizers=[
                "SkipLayerNormFusion",  # slower than the two nodes it replaces
                "WeightBiasQuantization",  # would round the spared layers, with one scale each
            ],
        )
        # It would go on with a slower provider, and only warn.
        self._session.disable_fallback()
        if (needed := providers[0][0]) not in self._session.get_providers():
            raise RuntimeError(
                f"This model was built for a CUDA GPU, and ONNX Runtime has no {needed} here. "
                "Install onnxruntime-gpu, or run the search with `target: cpu`."
            )
        self._names = [each.name for each in self._session.get_inputs()]

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        return list(self._session.run(None, dict(zip(self._names, feed, strict=True))))


def _level(settings: Settings) -> Any:
    levels = onnxruntime.GraphOptimizationLevel
    if settings.fusion:
        return (
            levels.ORT_ENABLE_EXTENDED if "extended" in settings.options else levels.ORT_ENABLE_ALL
        )
    return levels.ORT_DISABLE_ALL if "unoptimised" in settings.options else levels.ORT_ENABLE_BASIC


def _providers(folder: Path, settings: Settings) -> list[tuple[str, dict[str, Any]]]:
    if settings.device == "cpu":
        return [("CPUExecutionProvider", {})]
    # A search by timing could choose other kernels in each process.
    cuda = {"use_tf32": int(settings.precision == "tf32"), "cudnn_conv_algo_search": "HEURISTIC"}
    providers = [("CUDAExecutionProvider", cuda)]
    if providers[0][0] in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()
    if (file := folder / TENSORRT_FILE).exists():
        cache = {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(file.parent)}
        providers.insert(0, ("TensorrtExecutionProvider", json.loads(file.read_text()) | cache))
    return providers
