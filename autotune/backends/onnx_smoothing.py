"""SmoothQuant on an ONNX graph: outlier channels of an activation move into the next weights."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import torch

from autotune.backends.onnx_graph import is_transposed, name_nodes, only_reader
from autotune.compress.balance import balancing_scales
from autotune.runtime.manifest import Feed

LEAST_GAIN = 1.5  # in the step of an activation; less is not worth a multiplication


def smooth(model: ir.Model, feeds: Sequence[Feed]) -> None:
    readers: dict[Any, list[Any]] = defaultdict(list)
    for node in model.graph:
        if _weights(node) is not None:
            readers[node.inputs[0]].append(node)
    for (value, nodes), peaks in zip(readers.items(), _peaks(model, readers, feeds), strict=True):
        weights = [torch.tensor(_weights(node)) for node in nodes]
        scales = balancing_scales(torch.tensor(peaks), weights).numpy()
        if peaks.max() < LEAST_GAIN * (peaks / scales).max():
            continue
        tape = ir.tape.Tape()
        factors = tape.initializer(ir.tensor(1 / scales), f"{value.name}.factors")
        smoothed = tape.op("Mul", [value, factors])
        name_nodes(tape, f"{value.name}.smoothed")
        model.graph.register_initializer(factors)
        nodes[0].prepend(tape.nodes)
        for node in nodes:
            scaled = _weights(node) * scales
            stored = scaled if is_transposed(node) else np.ascontiguousarray(scaled.T)
            node.inputs[1].const_value = ir.tensor(stored, name=node.inputs[1].name)
            node.replace_input_with(0, smoothed)


def _weights(node: Any) -> Any:
    """As (outputs, channels), where the node is a linear layer with weights of its own."""
    if node.op_type not in ("MatMul", "Gemm") or node.attributes.get_int("transA", 0):
        return None
    stored = node.inputs[1].const_value
    if stored is None or len(stored.shape) != 2 or only_reader(node.inputs[1]) is None:
        return None
    return stored.numpy() if is_transposed(node) else stored.numpy().T


def _peaks(model: ir.Model, values: Any, feeds: Sequence[Feed]) -> list[np.ndarray]:
    """The largest magnitude in each channel of each value."""
    outputs = list(model.graph.outputs)
    model.graph.outputs.extend(value for value in values if value not in outputs)
    with tempfile.TemporaryDirectory() as scratch:
        ir.save(model, Path(scratch, "model.onnx"), external_data="weights")
        model.graph.outputs[:] = outputs
        session = onnxruntime.InferenceSession(Path(scratch, "model.onnx"))
        inputs, names = [each.name for each in model.graph.inputs], [each.name for each in values]
        found = [
            [
                np.abs(array).reshape(-1, array.shape[-1]).max(0)
                for array in session.run(names, dict(zip(inputs, feed, strict=True)))
            ]
            for feed in (feeds if names else [])
        ]
    return [np.max(each, axis=0) for each in zip(*found, strict=True)]
