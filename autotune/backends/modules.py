"""What build steps do with a PyTorch module. Imported only inside them."""

import shutil
from typing import Any

import cloudpickle
import torch
from torch.overrides import TorchFunctionMode

from autotune.backends import guards
from autotune.backends.base import Build
from autotune.compress import layers, merging
from autotune.compress import precision as narrowing
from autotune.runtime.manifest import ANY_SIZE
from autotune.runtime.pickles import CODE_FOLDER, ENVIRONMENT_FILE
from autotune.runtime.torch_engine import DTYPES, load_module, to_tensors
from autotune.workload.eager import save_module

__all__ = ["cast", "example", "export", "load_module", "require_traceable", "save_eager", "trace"]

_READS_VALUES = ("aten.item", "aten._local_scalar_dense", "aten.tolist")


def example(build: Build, device: str = "cpu") -> tuple[torch.Tensor, ...]:
    return tuple(to_tensors(build.bundle.example_feed(), device))


def cast(build: Build, module: torch.nn.Module, precision: str) -> torch.nn.Module:
    require_range(build, module, precision)
    return narrowing.cast(module, DTYPES[precision]) if precision in DTYPES else module


def require_range(build: Build, module: torch.nn.Module, precision: str) -> None:
    if precision == "fp16":
        feeds = list(map(to_tensors, build.bundle.calibration_feeds(batch_size=8)))
        for name, near in narrowing.near_overflow(module, feeds).items():
            if near:
                raise OverflowError(f"{name} has values that are too large for fp16")


def save_eager(module: torch.nn.Module, build: Build) -> None:
    for code in (layers, merging):
        cloudpickle.register_pickle_by_value(code)
    save_module(module, build.target)
    shutil.copyfile(build.source / ENVIRONMENT_FILE, build.target / ENVIRONMENT_FILE)
    if (build.source / CODE_FOLDER).is_dir():
        shutil.copytree(build.source / CODE_FOLDER, build.target / CODE_FOLDER)


def export(build: Build, module: torch.nn.Module, device: str = "cpu") -> Any:
    """Raises where the graph would depend on the example's values, rows or length."""
    interface, inputs = build.bundle.interface, example(build, device)
    shapes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(shape) if size == ANY_SIZE}
        for shape in interface.input_shapes
    )
    with torch.no_grad():
        program = torch.export.export(module, inputs, dynamic_shapes=(shapes,))
    guards.require_any_size(program, module, example(build, device), build.bundle.longest_text)
    return program


def require_traceable(build: Build, module: torch.nn.Module) -> Any:
    """A trace silently keeps the example's branches and numbers. Export refuses to."""
    program = export(build, module)
    if any(str(node.target).startswith(_READS_VALUES) for node in program.graph.nodes):
        raise ValueError("the model reads tensor values in Python, which a trace would freeze")
    return program


def trace(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
    with torch.no_grad(), _NamedSqueezes():
        return torch.jit.trace(module, inputs, check_trace=False)


class Positional(torch.nn.Module):
    """A graph with the signature that `export` expects."""

    def __init__(self, graph: torch.nn.Module) -> None:
        super().__init__()
        self.network = graph  # a GraphModule around it reserves `graph`

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.network(*inputs)


class SpareRows(torch.nn.Module):
    """cuBLAS refuses an int8 product of 16 rows or fewer, and a graph cannot branch on them."""

    ROWS = 16

    def __init__(self, layer: torch.nn.Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = self.layer(torch.nn.functional.pad(rows, (0, 0, 0, self.ROWS)))
        return outputs[: rows.shape[0]].reshape(*inputs.shape[:-1], -1)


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
