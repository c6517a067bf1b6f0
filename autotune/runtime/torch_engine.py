"""Runs a pickled module or a frozen TorchScript graph."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .cuda import Launcher
from .manifest import Feed, Interface, Settings
from .pickles import admit

MODULE_FILE = "module.pt"
SCRIPT_FILE = "script.pt"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def load_module(folder: Path) -> torch.nn.Module:
    admit(folder)
    module: torch.nn.Module = torch.load(folder / MODULE_FILE, weights_only=False)
    return module


def to_tensors(feed: Feed, device: str = "cpu") -> list[torch.Tensor]:
    """Copies, since a model may change its inputs in place."""
    return [torch.from_numpy(array.copy()).to(device) for array in feed]


def to_array(tensor: torch.Tensor) -> np.ndarray:
    return _widened(tensor).numpy(force=True)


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
        with warnings.catch_warnings(action="ignore"):  # TorchScript and int8 deprecations
            self.module = self.load(folder, settings)
        self._launcher = Launcher(self._forward, folder, settings, interface) if on_gpu else None

    def load(self, folder: Path, settings: Settings) -> Any:
        if settings.fusion:
            script = torch.jit.load(folder / SCRIPT_FILE, map_location=settings.device)
            # After loading, since its result may not reload.
            halved = settings.precision in DTYPES
            return script if halved else torch.jit.optimize_for_inference(script)
        module = load_module(folder).to(settings.device)
        for layer in module.modules():
            if isinstance(layer, torch.nn.Linear) and getattr(layer, "two_of_four", False):
                packed = torch.sparse.to_sparse_semi_structured(layer.weight.detach())
                layer.weight = torch.nn.Parameter(packed, requires_grad=False)
                # Its kernel ignores strides, and so misreads a slice such as `tokens[:, 0]`.
                layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
                # Its products come transposed, which `view` and fused attention refuse.
                layer.register_forward_hook(lambda _, __, output: output.contiguous())
        return torch.compile(module, dynamic=True) if "compiled" in settings.options else module

    def __call__(self, feed: Feed) -> list[np.ndarray]:
        with torch.inference_mode():
            if self._launcher:
                return self._launcher(feed)
            return list(map(to_array, self.module(*to_tensors(feed))))

    def _forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(_widened, self.module(*inputs)))
