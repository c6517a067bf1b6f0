"""What build steps do with a PyTorch module. Imported only inside them."""

import shutil
from typing import Any

import cloudpickle
import torch
from torch.overrides import TorchFunctionMode

from autotune.backends.base import Build
from autotune.compress import layers, merging
from autotune.runtime.manifest import TOKEN_AXIS
from autotune.runtime.torch_engine import (
    CODE_FOLDER,
    DTYPES,
    ENVIRONMENT_FILE,
    load_module,
    to_tensors,
)
from autotune.workload.eager import save_module

__all__ = ["cast", "example", "export", "load_module", "require_traceable", "save_eager", "trace"]

_READS_VALUES = ("aten.item", "aten._local_scalar_dense", "aten.tolist")


def example(build: Build, device: str = "cpu", precision: str = "fp32") -> tuple[torch.Tensor, ...]:
    return tuple(to_tensors(build.bundle.example_feed(), device, precision))


def cast(module: torch.nn.Module, precision: str) -> torch.nn.Module:
    return module.to(DTYPES[precision]) if precision in DTYPES else module


def save_eager(module: torch.nn.Module, build: Build) -> None:
    for code in (layers, merging):
        cloudpickle.register_pickle_by_value(code)
    save_module(module, build.target)
    shutil.copyfile(build.source / ENVIRONMENT_FILE, build.target / ENVIRONMENT_FILE)
    if (build.source / CODE_FOLDER).is_dir():
        shutil.copytree(build.source / CODE_FOLDER, build.target / CODE_FOLDER)


def export(
    build: Build, module: torch.nn.Module, device: str = "cpu", precision: str = "fp32"
) -> Any:
    """Raises where the graph would depend on the example's values, rows or length."""
    dynamic = torch.export.Dim.DYNAMIC
    shapes = tuple(
        {0: dynamic, 1: dynamic} if tensor.shape == [TOKEN_AXIS] else {0: dynamic}
        for tensor in build.bundle.interface.inputs
    )
    with torch.no_grad():
        inputs = example(build, device, precision)
        return torch.export.export(module, inputs, dynamic_shapes=(shapes,))


def require_traceable(build: Build, module: torch.nn.Module) -> None:
    """A trace silently keeps the example's branches and numbers. Export refuses to."""
    if any(
        str(node.target).startswith(_READS_VALUES) for node in export(build, module).graph.nodes
    ):
        raise ValueError("the model reads tensor values in Python, which a trace would freeze")


def trace(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
    with torch.no_grad(), _NamedSqueezes():
        return torch.jit.trace(module, inputs, check_trace=False)


class _NamedSqueezes(TorchFunctionMode):
    """A bare `squeeze()` has a rank that depends on the rows, which OpenVINO cannot compile."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function.__name__ != "squeeze" or len(arguments) > 1 or keywords:
            return function(*arguments, **keywords or {})
        [tensor] = arguments
        for axis in reversed([axis for axis, size in enumerate(tensor.shape) if size == 1]):
            tensor = tensor.squeeze(axis)
        return tensor
