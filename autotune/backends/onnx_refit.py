"""A pruned or retrained module's weights in an earlier graph, which is far quicker than an export.

Imported only inside build steps. Widths that the model's code spells out stay as they were, so the
result must be checked.
"""

import ast
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import nn

from autotune.backends.onnx_graph import SCOPES


@torch.no_grad()
def refit(model: ir.Model, module: nn.Module) -> set[ir.Value]:
    """Gives the values that it has set."""
    graph, state, layers = model.graph, module.state_dict(), dict(module.named_modules())
    placed = set()

    def stored(name: str, tensor: torch.Tensor) -> Any:
        if name not in graph.initializers:
            graph.initializers.add(ir.val(name, const_value=ir.tensor(0.0)))
        value, array = graph.initializers[name], ir.tensor(tensor.contiguous().numpy(), name=name)
        value.const_value, value.shape, value.dtype = array, ir.Shape(tensor.shape), array.dtype
        placed.add(value)
        return value

    for name in graph.initializers.keys() & state.keys():
        stored(name, state[name])
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get(SCOPES, "[]"))  # the last is its own name
        layer = scopes[-2] if len(scopes) > 1 else ""
        if (removed := f"{layer}.value") in state:  # see layers.Constant
            node.outputs[0].replace_all_uses_with(stored(removed, state[removed]))
        elif layer in layers:
            weights = _weights(node, layer, layers)
            node.resize_inputs(max(len(node.inputs), 1 + len(weights)))
            for at, named in enumerate(weights.items(), 1):
                node.replace_input_with(at, stored(*named))
    RemoveUnusedNodesPass()(model)
    return placed


def hollow(model: ir.Model, module: nn.Module) -> bool:
    """Empties the weights. False if the exporter may have folded some into other constants."""
    for value in refit(model, module):
        value.const_value = ir.tensor([], value.dtype, value.name)
    inputs = (each for node in model.graph.all_nodes() for each in node.inputs if each)
    constants = (e for e in map(ir.convenience.get_const_tensor, inputs) if e is not None)
    return not any(each.size > 1 and each.dtype.is_floating_point() for each in constants)


def follow_widths(model: ir.Model) -> None:
    graph = model.graph
    for node in [each for each in graph if each.op_type == "Attention"]:
        _recount_heads(node)
    for value in (each for node in graph for each in node.outputs):
        if value.shape and not value.is_graph_output():  # a session works the widths out anew
            value.shape = ir.Shape([None if isinstance(e, int) else e for e in value.shape])


def _weights(node: Any, name: str, layers: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Its inputs after the first. The exporter renames, folds and merges them, so names won't do."""
    layer, kind = layers[name], node.op_type
    if kind == "Conv" and isinstance(layer, nn.BatchNorm2d):
        name = node.inputs[1].name.removesuffix(".weight")
        statistics: Any = layer.running_mean, layer.running_var, layer.eps, layer.weight, layer.bias
        folded = nn.utils.fuse_conv_bn_weights(layers[name].weight, layers[name].bias, *statistics)
        return dict(zip((f"{name}.weight", f"{name}.folded_bias"), folded, strict=True))
    if kind == "MatMul" and isinstance(layer, nn.Linear):
        return {f"{name}.transposed": layer.weight.T}
    if kind == "Add" and isinstance(layer, nn.Linear):
        return {f"{name}.bias": layer.bias}
    if kind in ("Gemm", "Conv", "LayerNormalization"):
        return dict(layer.named_parameters(name, recurse=False))
    return {}


def _recount_heads(node: Any) -> None:
    for name, heads in zip(("q_num_heads", "kv_num_heads"), node.inputs, strict=False):
        product = heads.producer()
        product = product.inputs[0].producer() if product.op_type == "Add" else product
        if name in node.attributes and product.op_type == "MatMul":
            count = node.attributes.get_int(name) * product.inputs[1].shape[-1] // heads.shape[-1]
            node.attributes.add(ir.AttrInt64(name, count))
