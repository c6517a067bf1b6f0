"""`.pt2` and `.onnx` files, which hold a graph and no modules."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from autotune.errors import InputError
from autotune.storage import digest
from autotune.workload.adapters import Exported
from autotune.workload.models.source import Source

NO_LIMIT = 2**31


def load(name: str) -> Source:
    path = Path(name)
    return _onnx(path) if path.suffix.lower() == ".onnx" else _exported(path)


def _exported(path: Path) -> Source:
    module = Exported(path.read_bytes())
    values = {node.name: node.meta.get("val") for node in module.program.graph.nodes}
    inputs: Any = {e.name: values[e.name] for e in module.arguments if not hasattr(e, "value")}
    rows = next(iter(inputs.values())).shape[0]
    limits = [rows, rows]
    if not isinstance(rows, int):
        allowed = module.program.range_constraints[rows.node.expr]
        least = int(allowed.lower) if allowed.lower > 2 else 1  # export assumes two, and takes one
        limits = [least, int(min(allowed.upper, NO_LIMIT))]
    return Source(
        module,
        form="pt2",
        input_names=list(inputs),
        required_inputs=len(inputs),
        input_types={name: str(e.dtype).removeprefix("torch.") for name, e in inputs.items()},
        batch_limits=None if limits == [1, NO_LIMIT] else limits,
        linear_share=_matrix_share(each.shape for each in module.parameters()),
        settings=digest(module.archive),
    )


class _Session(torch.nn.Module):
    """Only so that an ONNX graph is inspected as any module is. It is served without torch."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        super().__init__()
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.takes, self.gives = self._session.get_inputs(), self._session.get_outputs()

    def forward(self, *inputs: torch.Tensor) -> Any:
        feed = {taken.name: each.numpy() for taken, each in zip(self.takes, inputs, strict=True)}
        outputs = list(map(torch.from_numpy, self._session.run(None, feed)))
        names = [each.name for each in self.gives]
        return outputs[0] if len(outputs) == 1 else dict(zip(names, outputs, strict=True))


def _onnx(path: Path) -> Source:
    import onnx_ir

    session, graph = _Session(path), onnx_ir.load(path).graph
    for each in (*session.takes, *session.gives):
        if not each.type.startswith("tensor(") or "string" in each.type:
            raise InputError(f"{path}: `{each.name}` is a {each.type}, not a tensor of numbers.")
    types: Any = {each.name: each.dtype for each in graph.inputs}
    weights: Any = [each.const_value for each in graph.initializers.values()]
    rows = session.takes[0].shape[0] if session.takes[0].shape else None
    return Source(
        session,
        form="onnx",
        onnx_file=path,
        input_names=[each.name for each in session.takes],
        required_inputs=len(session.takes),
        input_types={each.name: str(types[each.name].numpy()) for each in session.takes},
        batch_limits=[rows, rows] if isinstance(rows, int) else None,
        linear_share=_matrix_share(each.shape.numpy() for each in weights),
        settings=[digest(path.read_bytes()), *(digest(each.tobytes()) for each in weights)],
    )


def _matrix_share(shapes: Iterable[Sequence[int]]) -> float:
    sizes = [(len(shape), math.prod(shape)) for shape in shapes]
    return sum(size for axes, size in sizes if axes == 2) / max(sum(s for _, s in sizes), 1)
