"""Runs a pickled module or a frozen TorchScript graph."""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .cuda import Launcher
from .feeds import Feed
from .manifest import Interface, Settings

MODULE_FILE = "module.pt"
SCRIPT_FILE = "script.pt"
CODE_FOLDER = "code"
ENVIRONMENT_FILE = "environment.json"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def python_version() -> str:
    return f"{sys.version_info.major}.{sys.version_info.minor}"


def load_module(folder: Path) -> torch.nn.Module:
    # The user's classes are pickled by value: bytecode, which one Python version reads.
    needed = json.loads((folder / ENVIRONMENT_FILE).read_text())["python"]
    if needed != python_version():
        raise RuntimeError(f"This eager model needs Python {needed}, not {python_version()}.")
    if (code := folder / CODE_FOLDER).is_dir() and str(code) not in sys.path:
        sys.path.append(str(code))  # for imports inside functions
    module: torch.nn.Module = torch.load(folder / MODULE_FILE, weights_only=False)
    return module


def to_tensors(feed: Feed, device: str = "cpu", precision: str = "fp32") -> list[torch.Tensor]:
    """Copies, since a model may change its inputs in place."""
    return [_halved(torch.from_numpy(array.copy()).to(device), precision) for array in feed]


def to_array(tensor: torch.Tensor) -> np.ndarray:
    return _widened(tensor).cpu().numpy()


def _halved(tensor: torch.Tensor, precision: str) -> torch.Tensor:
    halves = precision in DTYPES and tensor.is_floating_point()
    return tensor.to(DTYPES[precision]) if halves else tensor


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in DTYPES.values() else tensor


class Engine:
    def __init__(self, folder: Path, settings: Settings, interface: Interface) -> None:
        on_gpu = settings.device == "cuda"
        if on_gpu and not torch.cuda.is_available():
            raise RuntimeError(
                "This model was built for a CUDA GPU, and PyTorch finds none here. "
                "For a CPU, run the search with `target: cpu`."
            )
        torch.set_num_threads(settings.threads)
        self._precision = settings.precision
        with warnings.catch_warnings(action="ignore"):  # TorchScript and int8 deprecations
            self._module = self.load(folder, settings)
        self._launcher = Launcher(self._forward, folder, settings, interface) if on_gpu else None

    def load(self, folder: Path, settings: Settings) -> Any:
        if not settings.fusion:
            return load_module(folder).to(settings.device)
        module = torch.jit.load(folder / SCRIPT_FILE, map_location=settings.device)
        # After loading, since its result may not reload.
        return module if settings.precision in DTYPES else torch.jit.optimize_for_inference(module)

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        with torch.inference_mode():
            if self._launcher:
                return self._launcher(feed)
            return list(map(to_array, self._forward(to_tensors(feed))))

    def _forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        outputs = self._module(*(_halved(each, self._precision) for each in inputs))
        return list(map(_widened, outputs))
