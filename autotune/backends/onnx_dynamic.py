"""Dynamic int8 on an ONNX graph. Imported only inside build steps.

These are the nodes and weights that ONNX Runtime's quantizer makes, and so the kernels too. That
one rounds a channel at a time and copies the model thrice, which takes several times as long.
"""

from collections.abc import Collection
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from autotune.backends.onnx_graph import is_transposed, name_nodes


def quantize_products(
    model: ir.Model, spared: Collection[str], per_channel: bool, saturates: bool
) -> None:
    """With `saturates`, for a CPU whose int8 sums overflow on weights of eight bits."""
    graph, largest_code = model.graph, 64 if saturates else 127
    activations: dict[Any, Any] = {}

    @cache  # layers may share their weights
    def rounded(stored: Any, transposed: bool) -> list[Any]:
        weights = stored.const_value.numpy().T if transposed else stored.const_value.numpy()
        scales = np.abs(weights).max(axis=0 if per_channel else None) / np.float32(largest_code)
        scales = np.where(scales < np.finfo(np.float32).tiny, np.float32(1), scales)
        arrays = {
            "codes": np.rint(weights / scales).astype(np.int8, order="C"),
            "scales": scales,
            "zeros": np.zeros(scales.shape, np.int8),
        }
        prefix = f"{stored.name}.transposed" if transposed else stored.name
        values = [ir.val(f"{prefix}.{k}", const_value=ir.tensor(v)) for k, v in arrays.items()]
        for value in values:
            graph.register_initializer(value)
        return values

    for node in [each for each in graph if _is_linear(each) and each.name not in spared]:
        rows, stored, *bias = filter(None, node.inputs)
        tape = ir.tape.Tape()
        if rows not in activations:
            activations[rows] = tape.op_multi_out("DynamicQuantizeLinear", [rows], num_outputs=3)
        codes, scale, zero = activations[rows]
        weights, scales, zeros = rounded(stored, is_transposed(node))
        sums = tape.op("MatMulInteger", [codes, weights, zero, zeros])
        floats = tape.op("Cast", [sums], {"to": ir.DataType.FLOAT})
        result = tape.op("Mul", [floats, tape.op("Mul", [scale, scales])])
        result = tape.op("Add", [result, *bias]) if bias else result
        name_nodes(tape, f"{node.outputs[0].name}.int8")
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], tape.nodes, node.outputs, [result]
        )
    RemoveUnusedNodesPass()(model)


def _is_linear(node: Any) -> bool:
    if node.op_type not in ("MatMul", "Gemm") or not node.inputs[1].is_initializer():
        return False
    weights, attributes = node.inputs[1].const_value, node.attributes
    is_scaled = any(attributes.get_float(name, 1.0) != 1 for name in ("alpha", "beta"))
    is_matrix = len(weights.shape) == 2 and weights.dtype == ir.DataType.FLOAT
    return is_matrix and not is_scaled and not attributes.get_int("transA", 0)
