"""Runs a pickled module or a frozen TorchScript graph."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

from .feeds import Feed
from .manifest import Interface, Settings

MODULE_FILE = "module.pt"
SCRIPT_FILE = "script.pt"
CODE_FOLDER = "code"
ENVIRONMENT_FILE = "environment.json"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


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
    cast = None if precision == "fp32" else DTYPES[precision]
    return [
        torch.from_numpy(array.copy()).to(device, cast if array.dtype.kind == "f" else None)
        for array in feed
    ]


def to_array(tensor: torch.Tensor) -> np.ndarray:
    halved = tensor.dtype in (torch.bfloat16, torch.float16)
    return (tensor.float() if halved else tensor).cpu().numpy()


class Engine:
    def __init__(self, folder: Path, settings: Settings, interface: Interface) -> None:
        torch.set_num_threads(settings.threads)
        self._settings = settings
        with warnings.catch_warnings(action="ignore"):  # TorchScript and int8 deprecations
            if settings.fusion:
                self._module = torch.jit.load(folder / SCRIPT_FILE, map_location=settings.device)
                if settings.precision == "fp32":  # after loading: its result may not reload
                    self._module = torch.jit.optimize_for_inference(self._module)
            else:
                self._module = load_module(folder).to(settings.device)

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        with torch.inference_mode():
            tensors = to_tensors(feed, self._settings.device, self._settings.precision)
            return [to_array(output) for output in self._module(*tensors)]
