"""Folds each BatchNorm into the convolution before it, in a module that stays eager."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights


def fold(module: nn.Module, program: Any) -> nn.Module:
    """The module's exported `program` shows which convolutions a BatchNorm alone reads."""
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    calls = Counter(map(_owner, nodes))
    pairs = [
        (_owner(node.args[0]), _owner(node))
        for node in nodes
        if "batch_norm" in str(node.target) and len(node.args[0].users) == 1
    ]
    folded = 0
    for first, second in pairs:
        convolution, norm = module.get_submodule(first), module.get_submodule(second)
        is_plain = type(convolution) is nn.Conv2d and type(norm) is nn.BatchNorm2d
        if is_plain and calls[first] == calls[second] == 1 and _fold(convolution, norm):
            module.set_submodule(second, nn.Identity())
            folded += 1
    if not folded:
        raise ValueError("the model has no BatchNorm that can be folded")
    return module


def _owner(node: Any) -> str:
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(stack[-1][0]) if stack else ""


@torch.no_grad()
def _fold(convolution: Any, norm: Any) -> bool:
    if norm.running_mean is None:  # it uses each batch's own statistics
        return False
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    convolution.weight, convolution.bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, *statistics
    )
    return True
