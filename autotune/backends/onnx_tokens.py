"""Most classifiers read one token of their last layer, which then need not work on the others.

Imported only inside build steps.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from autotune.backends.onnx_graph import name_nodes

_BY_ELEMENT = {"Add", "Sub", "Mul", "Div", "Gelu", "Erf", "Relu", "Tanh", "Sigmoid", "Cast"}


def drop_unread_tokens(model: ir.Model) -> None:
    for node in [each for each in model.graph if _picks_a_token(each)]:
        _pick_early(node, model.graph)


def _picks_a_token(node: Any) -> bool:
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 1:
        return False
    tokens, place = node.inputs
    return _rank(tokens) == 3 and place.const_value is not None and _rank(place) == 0


def _pick_early(pick: Any, graph: Any) -> None:
    """Moves it ahead of all that serves it alone and treats each token by itself."""
    length, later = pick.inputs[0].shape[1], {pick: None}
    for node in reversed(graph):
        result, *others = node.outputs
        is_private = not others and not result.is_graph_output()
        if is_private and later.keys() >= {*result.consumers()} and _is_by_token(node, length):
            later[node] = None
    del later[pick]
    if not any(node.op_type == "MatMul" for node in later):
        return
    tape, prefix = ir.tape.Tape(), f"{pick.name}.early"
    place = tape.initializer(ir.tensor(pick.inputs[1].const_value.numpy()[None]), f"{prefix}.place")
    pick.replace_input_with(1, tape.initializer(ir.tensor(np.array(0)), f"{prefix}.only"))
    picked: dict[Any, Any] = {}
    for node in reversed(later):
        for at, value in enumerate(node.inputs):
            if _has_tokens(value, length) and value.producer() not in later:
                if value not in picked:
                    picked[value] = tape.op("Gather", [value, place], {"axis": 1})
                    picked[value].dtype, picked[value].shape = value.dtype, _one_token(value)
                    name_nodes(tape, prefix)
                    node.prepend(tape.nodes[-1])
                node.replace_input_with(at, picked[value])
        node.outputs[0].shape = _one_token(node.outputs[0])
    for initializer in tape.initializers:
        graph.register_initializer(initializer)


def _is_by_token(node: Any, length: Any) -> bool:
    if not _has_tokens(node.outputs[0], length):
        return False
    if node.op_type == "MatMul":
        return _rank(node.inputs[1]) == 2
    on_last_axis = node.attributes.get_int("axis", -1) in (-1, 2)
    is_norm = node.op_type == "LayerNormalization" and on_last_axis
    return (is_norm or node.op_type in _BY_ELEMENT) and all(
        _has_tokens(each, length) or _rank(each) in (0, 1) for each in filter(None, node.inputs)
    )


def _has_tokens(value: Any, length: Any) -> bool:
    return _rank(value) == 3 and value.shape[1] == length


def _rank(value: Any) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def _one_token(value: Any) -> ir.Shape:
    return ir.Shape([value.shape[0], 1, value.shape[2]])
