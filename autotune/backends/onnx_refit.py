"""A pruned module's weights in the graph of the whole one, which is far quicker than an export.

Imported only inside build steps. Widths that the model's code spells out stay as they were, so the
result must be checked.
"""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from autotune.backends.onnx_graph import SCOPES


def refit(model: ir.Model, weights: Mapping[str, np.ndarray]) -> None:
    """`weights` is the module's state, by name."""
    graph = model.graph
    for name, stored in graph.initializers.items():
        if name in weights:
            _store(stored, weights[name])
    for node in list(graph):
        layer = _layer(node)
        if (constant := weights.get(f"{layer}.value")) is not None:  # see layers.Constant
            value = ir.val(f"{node.name}.removed", const_value=ir.tensor(constant))
            graph.register_initializer(value)
            node.outputs[0].replace_all_uses_with(value)
        elif (matrix := weights.get(f"{layer}.weight")) is not None and _is_linear(node):
            _store(node.inputs[1], np.ascontiguousarray(matrix.T))  # which lost its name
    RemoveUnusedNodesPass()(model)
    for node in graph:
        if node.op_type == "Attention":
            _recount_heads(node)
    for node in graph:
        for value in node.outputs:
            if value.shape and not value.is_graph_output():  # a session works the widths out anew
                value.shape = ir.Shape([None if isinstance(e, int) else e for e in value.shape])


def _layer(node: Any) -> str | None:
    """The innermost module that it came from."""
    scopes = ast.literal_eval(node.metadata_props.get(SCOPES, "[]"))
    return scopes[-2] if len(scopes) > 1 else None


def _is_linear(node: Any) -> bool:
    return bool(node.op_type == "MatMul" and node.inputs[1].is_initializer())


def _store(stored: Any, array: np.ndarray) -> None:
    stored.const_value, stored.shape = ir.tensor(array, name=stored.name), ir.Shape(array.shape)


def _recount_heads(node: Any) -> None:
    for name, heads in zip(("q_num_heads", "kv_num_heads"), node.inputs, strict=False):
        product = heads.producer()
        product = product.inputs[0].producer() if product.op_type == "Add" else product
        if name in node.attributes and product.op_type == "MatMul":
            count = node.attributes.get_int(name) * product.inputs[1].shape[-1] // heads.shape[-1]
            node.attributes.add(ir.AttrInt64(name, count))
