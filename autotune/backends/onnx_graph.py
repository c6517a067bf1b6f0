"""Rewrites of an exported ONNX graph. Imported only inside build steps."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from autotune.runtime.onnxruntime_engine import MODEL_FILE

SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
SCOPES = "pkg.torch.onnx.name_scopes"  # the modules that a node came from
LARGE_TABLE = 100_000  # values; a smaller one is not worth any error


def save(model: ir.Model, folder: Path) -> None:
    ir.save(model, folder / MODEL_FILE, external_data=f"{MODEL_FILE}.data")


def tidy_attention(model: ir.Model) -> None:
    for node in [each for each in model.graph if each.op_type == "Attention"]:
        _fold_head_splits(node)
        _widen_mask(node)
    RemoveUnusedNodesPass()(model)


def _fold_head_splits(node: Any) -> None:
    """Attention splits and joins heads itself, far faster than the nodes around it do."""
    split = node.inputs[:3]
    whole, joined = list(map(_before_split, split)), _after_join(node.outputs[0])
    if joined and all(whole):
        for name, value in zip(("q_num_heads", "kv_num_heads"), split, strict=False):
            node.attributes.add(ir.AttrInt64(name, value.shape[1]))
        for position, value in enumerate(whole):
            node.replace_input_with(position, value)
        node.outputs[0].shape = joined.shape
        joined.replace_all_uses_with(node.outputs[0])


def _widen_mask(node: Any) -> None:
    """ONNX Runtime does not broadcast a mask over tokens, as PyTorch does."""
    mask = node.inputs[3] if len(node.inputs) > 3 else None
    if mask is None or (mask.shape and len(mask.shape) > 1 and 1 not in mask.shape[-2:]):
        return
    tape = ir.tape.Tape()
    tokens = [tape.op("Shape", [each], {"start": -2, "end": -1}) for each in node.inputs[:2]]
    node.replace_input_with(3, tape.op("Expand", [mask, tape.op("Concat", tokens, {"axis": 0})]))
    name_nodes(tape, f"{node.name}.mask")
    node.prepend(tape.nodes)


def name_nodes(tape: Any, prefix: str) -> None:
    for at, node in enumerate(tape.nodes):
        node.name = f"{prefix}_{at}"
        for position, value in enumerate(node.outputs):
            value.name = f"{node.name}_{position}"


def _before_split(heads: Any) -> Any:
    swap = heads.producer()
    reshape = swap.inputs[0].producer() if _swaps(swap) else None
    fits = reshape is not None and reshape.op_type == "Reshape" and _holds(reshape.inputs[0], heads)
    return reshape.inputs[0] if reshape and fits else None


def _after_join(heads: Any) -> Any:
    swap = only_reader(heads)
    reshape = only_reader(swap.outputs[0]) if _swaps(swap) else None
    if reshape is None or reshape.op_type != "Reshape" or reshape.outputs[0].is_graph_output():
        return None
    return reshape.outputs[0] if _holds(reshape.outputs[0], heads) else None


def only_reader(value: Any) -> Any:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def is_transposed(product: Any) -> bool:
    """Whether its weights are stored as (outputs, channels)."""
    return bool(product.attributes.get_int("transB", 0))


def _swaps(node: Any) -> bool:
    is_transpose = node is not None and node.op_type == "Transpose"
    return is_transpose and tuple(node.attributes.get_ints("perm", ())) == SWAP_HEADS_AND_TOKENS


def _holds(whole: Any, heads: Any) -> bool:
    """Whether (rows, tokens, width) is this (rows, heads, tokens, size)."""
    if whole.shape is None or heads.shape is None or heads.shape.has_unknown_dim():
        return False
    rows, count, tokens, size = heads.shape
    fixed = isinstance(count, int) and isinstance(size, int)
    return fixed and list(whole.shape) == [rows, tokens, count * size]


def quantize_tables(model: ir.Model) -> None:
    """Embedding tables as int8 with a scale a row, converted only for the rows looked up."""
    graph = model.graph
    for node in [each for each in graph if each.op_type == "Gather"]:
        table, indices = node.inputs
        if table is None or table.const_value is None or only_reader(table) is None:
            continue
        values = table.const_value.numpy()
        by_row = values.ndim == 2 and node.attributes.get_int("axis", 0) == 0
        if not by_row or values.dtype != np.float32 or values.size < LARGE_TABLE:
            continue
        scales = np.maximum(np.abs(values).max(axis=1, keepdims=True) / 127, np.float32(1e-30))
        tape = ir.tape.Tape()
        codes, scale = (
            tape.op("Gather", [tape.initializer(ir.tensor(array), f"{table.name}.{name}"), indices])
            for name, array in (
                ("codes", np.rint(values / scales).astype(np.int8)),
                ("scale", scales),
            )
        )
        rows = tape.op("Mul", [tape.op("Cast", [codes], {"to": ir.DataType.FLOAT}), scale])
        name_nodes(tape, f"{table.name}.lookup")
        for initializer in tape.initializers:
            graph.register_initializer(initializer)
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], tape.nodes, node.outputs, [rows]
        )
    RemoveUnusedNodesPass()(model)
